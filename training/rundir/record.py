"""manifest.json: what it takes to make a run again, and to tell whether that came out the same.

dataset-DIGEST.crc32: which images a run had before its dataset changed, so that --reproduce can pick them out.
"""

import itertools
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from dnnlib.errors import InputError
from dnnlib.files import atomic_write, write_text
from dnnlib.lenient_json import Json, as_dict, as_list
from training.config.recipe import Recipe
from training.data.contents import Contents

FORMAT = 1

_NAME = "manifest.json"


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / _NAME
    try:
        manifest = json.loads(path.read_bytes())  # knows UTF-8, -16 and -32, with or without a BOM
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
        raise InputError(f"{path} is not the manifest of a training run.")
    if manifest["format"] > FORMAT:
        raise InputError(f"{path} has format {manifest['format']}, and needs a newer stylegan2-hetero.")
    try:
        for name in ("plans", "snapshots"):
            entries = msgspec.convert(manifest.get(name), list[dict[str, Any]])
            msgspec.convert([entry.get("step") for entry in entries], list[int])
    except msgspec.ValidationError as error:
        raise InputError(
            f'{path} is damaged: "{name}" must be a list of entries, each with its "step". {error}.'
        ) from None
    return manifest


def history(folder: Path, step: int) -> dict[str, Any]:
    """Returns the parent, plans and snapshots that led up to `step`. A lost manifest gives none, and ends no run.

    The snapshot of that very step is left out unless its file is there and whole, so that it is written again.
    """
    try:
        manifest = read_manifest(folder)
    except InputError:
        return {"parent": None, "plans": [], "snapshots": []}
    entries = manifest["snapshots"]
    overwritten = [entry.get("file") for entry in entries if entry["step"] > step]
    own = [entry for entry in entries if entry["step"] == step]
    whole = [entry for entry in own if _is_there(folder, entry) and entry["file"] not in overwritten]
    overwritten += [entry.get("file") for entry in own if not whole]
    # The entries that are dropped were the only sign that these files hold other weights by now.
    earlier = [
        entry | {"file": None} if entry.get("file") in overwritten else entry
        for entry in entries
        if entry["step"] < step
    ]
    return {
        "parent": manifest.get("parent"),
        "plans": [plan for plan in plans_of(manifest) if plan["step"] < step],
        "snapshots": [*earlier, *whole],
    }


def plans_of(manifest: Json) -> list[Json]:
    """Returns the manifest's plans, each with its "data". Where that is not recorded, it cannot have changed."""
    data = data_entry(as_dict(manifest.get("options")), as_dict(manifest.get("dataset")))
    return [{"data": data, **as_dict(plan)} for plan in as_list(manifest.get("plans"))]


def plans_from_the_beginning(manifest: Json) -> list[Json]:
    """Like `plans_of`, but begins with the plans of the runs that this one has branched from."""
    return [*as_list(as_dict(manifest.get("parent")).get("plans")), *plans_of(manifest)]


def steps_of_changes(plans: list[Json], kimg_counts: bool = False) -> set[int]:
    """Returns the steps from which the recipe or the images were not as before."""

    def learned(plan: Json) -> object:
        with suppress(AttributeError, LookupError, TypeError, ValueError):  # People edit manifests.
            recipe = Recipe.from_document(plan["recipe"] | ({} if kimg_counts else {"kimg": 1}))
            return recipe, plan["data"]["digest"], plan["data"]["mirror"]
        return None

    pairs = itertools.pairwise((plan["step"], learned(plan)) for plan in plans)
    return {step for (_, before), (step, after) in pairs if before != after}


def data_entry(options: Json, dataset: Json) -> Json:
    """Returns what a plan records of its images, from the "options" and "dataset" of a checkpoint or a manifest."""
    return {
        "path": options.get("data"),
        "mirror": bool(options.get("mirror")),
        "digest": dataset.get("digest"),
        "images": dataset.get("images"),
    }


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    """Writes the manifest, with a line for each snapshot. Indenting thousands would take longer than a snapshot."""
    head = json.dumps({"format": FORMAT, **manifest, "snapshots": []}, indent=2)
    lines = json.dumps(manifest["snapshots"])[1:-1].replace("}, {", "},\n    {")
    write_text(folder / _NAME, head.replace('\n  "snapshots": []', f'\n  "snapshots": [\n    {lines}\n  ]'))


def _is_there(folder: Path, snapshot: Json) -> bool:
    try:
        return os.path.getsize(folder / snapshot["file"]) >= snapshot.get("bytes", 1)
    except (OSError, LookupError, TypeError):
        return False


def keep_checksums(folder: Path, contents: Contents) -> None:
    with atomic_write(_path(folder, contents.digest)) as file:
        file.write(contents.checksums.astype("<u4").tobytes())


def kept_checksums(folder: Path, digest: str) -> list[int] | None:
    try:
        return np.frombuffer(_path(folder, digest).read_bytes(), "<u4").tolist()
    except (OSError, ValueError):
        return None


def _path(folder: Path, digest: str) -> Path:
    return folder / f"dataset-{digest}.crc32"
