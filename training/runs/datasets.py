"""A run's dataset over time: finds it again, and tells whether it is still the same."""

import collections
import dataclasses
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dnnlib.errors import InputError
from dnnlib.files import user_path
from dnnlib.text import counted, first_few
from training.config.run_config import RunConfig
from training.data.archive import DatasetAway
from training.data.contents import Contents, read_contents
from training.data.dataset import SAMPLE, Dataset, open_dataset
from training.rundir.checkpoint import Checkpoint
from training.rundir.record import DatasetRecord, Settings

_SAMPLE_RESOLUTION = 32


def open_data(config: RunConfig, seed: int) -> Dataset:
    return open_dataset(
        user_path(config.data) if config.data else SAMPLE,
        cond=bool(config.cond),
        mirror=bool(config.mirror),
        mirror_y=bool(config.mirror_y),
        alpha=bool(config.alpha),
        subset=config.subset,
        holdout=config.holdout,
        seed=seed,
        resolution=config.resolution,
        # With --resolution, the grey sample stands in for the user's photos, so it is given their three channels.
        rgb=config.data is None and config.resolution is not None,
    )


def places_of_dataset(folder: Path, settings: Settings) -> list[str]:
    """Returns where a run's dataset was, and where it is if it has moved along with the run's folder."""
    if not (data := settings.options.data):
        return []
    return [data, os.path.normpath(folder.resolve() / (settings.dataset.from_run_folder or data))]


def holds_images_of(data: str, settings: Settings) -> bool:
    """Says whether a dataset, which may have been moved or zipped, holds the images of the run with those settings."""
    then = settings.options
    # A run without --data reads the sample in its own way.
    is_sample = then.data is None and Path(data) == SAMPLE
    try:
        reading = {name: getattr(then, name) for name in ("cond", "subset", "holdout", "resolution", "alpha")}
        dataset = open_data(RunConfig(data=None if is_sample else data, **reading), settings.recipe.seed)
    except InputError:
        return False
    return read_contents(dataset).digest == settings.dataset.digest


def trained_on(snapshot: Path, stored: Mapping[str, Any]) -> Path:
    """Returns the dataset that a snapshot's `training_set_kwargs` name, or raises if it is not here."""
    path = stored.get("path")
    if not isinstance(path, str):
        raise InputError(f"{snapshot} does not say what it was trained on. Give the images with --data.")
    # The snapshot may come from another copy of the project, whose sample has another path but the same images.
    if Path(path).parts[-3:] == SAMPLE.parts[-3:]:
        return SAMPLE
    if not os.path.exists(path):
        raise InputError(f"{snapshot} was trained on {path}, which is not here. Give the images with --data.")
    return Path(path)


def with_dataset_of(config: RunConfig, snapshot: Path, stored: Mapping[str, Any]) -> RunConfig:
    """Fills in the snapshot's dataset, and reads it as the snapshot's run did unless flags say otherwise."""
    path = trained_on(snapshot, stored)
    side = stored.get("resolution")
    settings: dict[str, Any] = {
        "data": None if path == SAMPLE else path,
        "cond": bool(stored.get("use_labels")),
        "mirror": bool(stored.get("xflip")),
        "mirror_y": bool(stored.get("yflip")),
        "alpha": bool(stored.get("alpha")),
        "resolution": None if path == SAMPLE and side == _SAMPLE_RESOLUTION else side,
    }
    return dataclasses.replace(config, **{name: v for name, v in settings.items() if getattr(config, name) is None})


def shape_differences(then: DatasetRecord, label_width: int | None, dataset: Dataset) -> list[str]:
    """Returns in words what the networks of a run could not take in that dataset."""
    sizes = {
        "resolution": (dataset.shape.size, then.resolution),
        "channels": (dataset.shape.channels, then.channels),
        "the labels' width": (dataset.labels.width, dataset.labels.width if label_width is None else label_width),
    }
    return [f"{name} ({now}, and {before} before)" for name, (now, before) in sizes.items() if now != before]


def differences(then: DatasetRecord, saved: Checkpoint | None, dataset: Dataset, contents: Contents) -> list[str]:
    """Returns in words how the images differ from a run's. Becoming unreadable, or being mended, does not count."""
    now = DatasetRecord.of(contents)
    if now.images != then.images:
        return [f"images ({now.images}, and {then.images} before)"]
    if not saved:
        return ["its images or labels"] if now.digest != then.digest else []
    changed = _changed_images(dataset, saved.contents, contents, saved.document.progress.unreadable)
    return ["its labels", *changed] if now.labels != then.labels else changed


def check_unchanged(dataset: Dataset, contents: Contents, saved: Checkpoint | None) -> None:
    """Refuses a folder whose images have changed since `contents` was read. A zip is checked whenever it is opened."""
    unreadable = [*dataset.unreadable, *(saved.document.progress.unreadable if saved else ())]
    if dataset.archive.is_folder and (
        changed := _changed_images(dataset, contents, read_contents(dataset), unreadable)
    ):
        raise InputError(
            f"--data {dataset.archive.path} has changed, in {changed[0]}. Put the earlier images back, or continue "
            "the run with --accept-data-change."
        )


def picked_by_checksum(dataset: Dataset, checksums: Sequence[int]) -> Dataset | None:
    """Returns those of the images that have the checksums, in that order, or None if one is missing."""
    places = collections.defaultdict[int, collections.deque[int]](collections.deque)
    for place, checksum in enumerate(read_contents(dataset).checksums.tolist()):
        places[checksum].append(place)
    try:
        return dataset.only([places[checksum].popleft() for checksum in checksums])
    except IndexError:
        return None


def _changed_images(dataset: Dataset, then: Contents, now: Contents, unreadable: Collection[str]) -> list[str]:
    places = [
        at for at in np.flatnonzero(now.checksums != then.checksums).tolist() if dataset.names[at] not in unreadable
    ]
    try:
        if all(dataset.read_or_replace([place])[1] for place in places):
            return []
    except DatasetAway:
        # A dataset that cannot be reached has not changed. The loader will wait for it to come back.
        return []
    return [f"{counted(len(places), 'image')}: {first_few([dataset.names[place] for place in places])}"]
