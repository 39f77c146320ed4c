"""Finds an extractor's weights, before any long work depends on them. Needs no torch."""

import importlib.metadata
import logging
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from dnnlib.downloads import local_file
from dnnlib.errors import InputError, first_line, ran_out_of_memory
from dnnlib.files import Memo, file_digest, user_path
from metrics.catalogue import Extractor, Metric

FOLDER_VARIABLE = "SG2_WEIGHTS_DIR"

_INCEPTION = "weights-inception-2015-12-05-6726825d.pth"
_INCEPTION_URL = f"https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/{_INCEPTION}"
_VGG16 = "vgg16.tv_in1k/model.safetensors"
_LPIPS = "lpips/vgg.pth"
# LPIPS's 1,472 linear weights are this file of the lpips package, 0.1.4, which cannot be installed without torchvision.
_BUNDLED_LPIPS = Path(__file__).with_name("lpips_weights") / "vgg.pth"
_HUB_TIMEOUT_SECONDS = 20
_HUB_REPOSITORIES = {
    "vgg16.tv_in1k": "timm/vgg16.tv_in1k",
    "dinov2-large": "facebook/dinov2-large",
    "dinov2-small": "facebook/dinov2-small",
}

# These are each extractor's files, under the names that they have in a folder of weights.
_FILES: dict[Extractor, tuple[str, ...]] = {
    "inception": (_INCEPTION,),
    "vgg16": (_VGG16,),
    "lpips": (_LPIPS, _VGG16),
    "dinov2-large": ("dinov2-large/config.json", "dinov2-large/model.safetensors"),
    "dinov2-small": ("dinov2-small/config.json", "dinov2-small/model.safetensors"),
}
_LOADING_PROGRAM = """
import sys
sys.path[0] = sys.argv[1]
from dnnlib.imports import lasting_imports
with lasting_imports():
    from metrics.extractors import try_loading
    try_loading()
"""

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Weights:
    extractor: Extractor
    files: tuple[Path, ...]
    # This is a digest of the files' contents.
    digest: str


def find_weights(metric: Metric, folder: Path | None = None) -> Weights:
    """Returns the metric's weights, checked to load. With `folder` or SG2_WEIGHTS_DIR, nothing is downloaded."""
    try:
        weights = locate(metric.extractor, folder)
        _check_loading(weights)
    except InputError as error:
        raise InputError(f"{metric.name}: {error}") from None
    return weights


def locate(extractor: Extractor, folder: Path | None) -> Weights:
    """Finds or downloads an extractor's files, without loading them."""
    if folder is None and os.environ.get(FOLDER_VARIABLE):
        folder = Path(os.environ[FOLDER_VARIABLE])
    files = tuple(_find_file(name, folder) for name in _FILES[extractor])
    return Weights(extractor, files, "-".join(map(_digest, files)))


@contextmanager
def loading(weights: Weights) -> Iterator[None]:
    """Turns a failure to build the network within the block into an InputError that names the files."""
    try:
        yield
    except Exception as error:
        # Damaged files fail in many ways.
        if isinstance(error, InputError) or ran_out_of_memory(error):
            raise
        files = " and ".join(map(str, weights.files))
        raise InputError(
            f"{weights.extractor} cannot be loaded from {files} ({first_line(error)}). Fetch the weights again."
        ) from None


def _check_loading(weights: Weights) -> None:
    """Loads the weights once in a child process, which reveals a damaged file without importing torch here."""
    memo = Memo("metrics", (sys.executable, importlib.metadata.version("torch")))
    if not memo.get(weights):
        trial = subprocess.run(
            [sys.executable, "-c", _LOADING_PROGRAM, Path(__file__).parents[1]],
            input=pickle.dumps(weights),
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
            capture_output=True,
        )
        if trial.returncode:
            last_line = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise InputError(last_line or f"Loading {weights.extractor} ended with status {trial.returncode}.")
        memo.put(weights, True)


def _find_file(name: str, folder: Path | None) -> Path:
    local = None if folder is None else (user_path(folder) / name).absolute()
    if local and os.path.isfile(local):
        return local
    if name == _LPIPS:
        return _BUNDLED_LPIPS
    model, _, file = name.partition("/")
    # Only Inception's file is not on the hub.
    repository = _HUB_REPOSITORIES.get(model)
    url = f"https://huggingface.co/{repository}/resolve/main/{file}" if repository else _INCEPTION_URL
    if local:
        raise InputError(f"there is no {local}. Put {url} there.")
    try:
        return _from_hub(repository, file) if repository else local_file(url)
    except InputError as error:
        raise InputError(f"{error} Or save {url} as DIR/{name}, and give --weights DIR.") from None


def _from_hub(repository: str, file: str) -> Path:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

    # Asking the hub for something newer would change the figures, and stall where there is no network.
    if isinstance(cached := try_to_load_from_cache(repository, file), str):
        return Path(cached)
    _log.info(f"Downloading {file} of {repository}")
    try:
        # Behind a silent firewall the download itself would try again for many minutes.
        get_hf_file_metadata(hf_hub_url(repository, file), timeout=_HUB_TIMEOUT_SECONDS)
        return Path(hf_hub_download(repository, file))
    except Exception as error:
        # Which errors the hub's library raises depends on its release.
        raise InputError(f"Cannot download {file} of {repository}: {first_line(error.__cause__ or error)}.") from None


def _digest(path: Path) -> str:
    try:
        status = path.stat()
        memo = Memo("metrics", str(path))
        stamp = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if memo.get(stamp) is None:
            memo.put(stamp, file_digest(path)[:20])
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}.") from None
    return memo.get(stamp)
