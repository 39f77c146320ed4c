"""Works out which images a snapshot was trained on, and how, from its run's folder or else from the snapshot alone."""

import dataclasses
import os
from pathlib import Path
from typing import NamedTuple

from dnnlib.errors import InputError
from dnnlib.text import counted
from training.config.derivation import base_recipe, make_recipe
from training.config.run_config import RunConfig
from training.data.dataset import SAMPLE, Dataset, open_dataset
from training.diagnosis.cures import Training
from training.inference.generator import ImageGenerator
from training.rundir.record import Settings, SnapshotEntry, read_manifest
from training.runs.datasets import holds_images_of, places_of_dataset, trained_on


class Provenance(NamedTuple):
    dataset: Dataset
    training: Training
    # These are None or empty for a snapshot that is not in its run's folder.
    kimg: float | None
    settings: Settings | None
    snapshots: list[SnapshotEntry]
    # Whether the dataset is the one that the snapshot was trained on.
    is_own_data: bool
    notes: list[str]


def provenance_of(snapshot: Path, generator: ImageGenerator, data: Path | None) -> Provenance:
    """`data` is the dataset that the user has named, if any."""
    folder = snapshot.parent
    manifest = read_manifest(folder)
    kimg = {entry.file: entry.kimg for entry in manifest.snapshots}.get(snapshot.name)
    run = manifest.settings if kimg is not None else None
    stored = generator.training_set

    own_places = [*(places_of_dataset(folder, run) if run else ()), str(stored.get("path"))]
    path = data or Path(next(filter(os.path.exists, own_places), None) or trained_on(snapshot, stored))
    is_own = data is None or os.path.realpath(data) in map(os.path.realpath, own_places)
    is_own = is_own or bool(run and holds_images_of(str(data), run))
    notes = []
    # The seed chooses among all the files, so it would choose others if some have been added or removed since.
    has_changed = bool(run and is_own and run.options.seed_chooses_images and not holds_images_of(str(path), run))
    if has_changed:
        notes.append("The dataset has changed since the run, so all its images count, even those that were left out.")
    dataset = _open_like_the_fakes(path, generator, run if is_own and not has_changed else None)

    if not run and is_own and isinstance(count := stored.get("max_size"), int) and count < len(dataset.names):
        notes.append(
            f"It was trained on {count:,} of these {counted(len(dataset.names), 'image')}. Copies show more clearly "
            "in its run's folder, which says which ones."
        )
    if run and not is_own:
        notes.append("These are not the images that it was trained on, so a copy of one of those is not found.")

    if run:
        # The settings may have changed since the snapshot, and a branch from before it takes those of that time.
        earlier = [plan for plan in manifest.plans if kimg is not None and plan.kimg < kimg]
        recipe = earlier[-1].recipe if earlier else run.recipe
        # A run keeps only the digest of its extension, so the user must name the file.
        flags = ["--extend", "YOUR_EXTENSION.py"] if recipe.extension else []
    else:
        recipe = make_recipe(RunConfig(), dataset.shape)
        recipe = dataclasses.replace(recipe, transforms=generator.transforms or recipe.transforms)
        flags = _data_flags(dataset, mirror=bool(stored.get("xflip")))
    usual = base_recipe(recipe.cfg, dataset.shape, recipe.batch)
    p = (generator.p or 0) if run else generator.p
    training = Training(recipe=recipe, usual=usual, p=p, folder=folder if run else None, flags=flags)
    return Provenance(dataset, training, kimg, run, manifest.snapshots if run else [], is_own, notes)


def _open_like_the_fakes(path: Path, generator: ImageGenerator, run: Settings | None) -> Dataset:
    """Opens the reals with the fakes' size and channels. Given their run, it leaves out those that it did not use."""
    G, stored = generator.G, generator.training_set
    dataset = open_dataset(
        path,
        cond=G.c_dim > 0,
        # A file that does not say may have been trained with flips, which must not pass for a leak.
        mirror=bool(stored.get("xflip", True)),
        mirror_y=bool(stored.get("yflip")),
        subset=run.options.subset if run else None,
        holdout=run.options.holdout if run else None,
        seed=run.recipe.seed if run else 0,
        resolution=G.image_shape.size,
        rgb=G.img_channels == 3,
        alpha=G.img_channels == 4,
    )
    if dataset.shape.channels != G.img_channels:
        raise InputError(f"--data {path}: its images are in colour, and the network draws grey ones.")
    if (width := dataset.labels.width) != G.c_dim:
        raise InputError(f"--data {path}: its labels have width {width}, and the snapshot's {G.c_dim}.")
    return dataset


def _data_flags(dataset: Dataset, mirror: bool) -> list[str]:
    """Returns the flags of train.py that read the dataset in this way."""
    switches = {
        "--cond": dataset.labels.width,
        "--mirror": mirror,
        "--mirror-y": dataset.mirror_y,
        "--alpha": dataset.shape.channels == 4,
    }
    return [
        *([] if dataset.archive.path == SAMPLE else ["--data", str(dataset.archive.path)]),
        *(["--resolution", str(dataset.shape.size)] if dataset.has_other_sizes else []),
        *(word for flag, is_on in switches.items() if is_on for word in (flag, "1")),
    ]
