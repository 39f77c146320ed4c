"""Finds the images that each stretch of a run was trained on, for --reproduce."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from dnnlib.errors import InputError
from dnnlib.lenient_json import as_dict, as_text
from training.config.run_config import RunConfig
from training.data.contents import Contents, read_contents
from training.data.dataset import Dataset
from training.rundir.record import kept_checksums
from training.runs.datasets import open_data, picked_by_checksum


class PastDatasets:
    """Opens each dataset of a run once. `config` has the place of the last one."""

    def __init__(self, config: RunConfig, manifest: dict[str, Any], original: Path) -> None:
        self._config = config
        self._manifest = manifest
        self._original = original
        self._found: dict[tuple[str, bool], tuple[Dataset, Contents]] = {}

    def of(self, data: dict[str, Any]) -> tuple[Dataset, Contents]:
        """Returns the dataset of a plan's "data". If the last one has changed since, the comparison will say so."""
        key = data["digest"], data["mirror"]
        if key not in self._found:
            config = dataclasses.replace(self._config, mirror=data["mirror"])
            is_last = data["digest"] == self._manifest["dataset"]["digest"]
            dataset = open_data(config, self._manifest["seed"]) if is_last else self._earlier(config, data)
            self._found[key] = dataset, read_contents(dataset)
        return self._found[key]

    def _earlier(self, config: RunConfig, data: dict[str, Any]) -> Dataset:
        """Returns an earlier dataset: from its own place, or picked out of a later one that still has its images."""
        seed = self._manifest["seed"]
        parent = Path(as_text(as_dict(self._manifest.get("parent")).get("run")))
        checksums = kept_checksums(self._original, data["digest"]) or kept_checksums(parent, data["digest"])
        for path in dict.fromkeys([data["path"], config.data]):
            if path is None or os.path.exists(path):
                whole = dataclasses.replace(config, data=path, subset=None if checksums else config.subset)
                dataset: Dataset | None = open_data(whole, seed)
                if dataset and checksums:
                    dataset = picked_by_checksum(dataset, checksums)
                if dataset and read_contents(dataset).digest == data["digest"]:
                    return dataset
        raise InputError(
            f"Until its dataset changed, {self._original} was trained on {data['images']:,} images in {data['path']}, "
            "and some of them are gone or have other labels. Put them back there, and give the later ones with --data."
        )
