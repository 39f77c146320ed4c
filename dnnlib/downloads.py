"""Opens files that are named by a path or a URL, and caches downloads."""

import hashlib
import logging
import math
import os
import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from dnnlib.errors import InputError
from dnnlib.files import atomic_write, cache_folder, user_path
from dnnlib.text import printable

if TYPE_CHECKING:
    from requests import Response

_ATTEMPTS = 3
# A run downloads its default metric's weights, and behind a silent firewall it must not wait minutes to learn that.
_CONNECT_SECONDS = 7
_TIMEOUT_SECONDS = 60
# A download is tried again after these HTTP statuses, and after any from 500 up.
_RETRIED_STATUSES = (408, 429)
_MIB = 1 << 20

_log = logging.getLogger(__name__)


def open_url(
    url: str | os.PathLike[str],
    cache_dir: str | os.PathLike[str] | None = None,
    num_attempts: int = _ATTEMPTS,
    verbose: bool = True,
    return_filename: bool = False,
    cache: bool = True,
) -> Any:
    """Opens a path or URL for reading in binary, or with `return_filename` returns its path.

    A download is kept in `cache_dir`, by default the project's cache, unless `cache` is false.
    """
    source = os.fspath(url)
    if num_attempts < 1 or (return_filename and not cache):
        raise InputError("open_url needs at least one attempt, and can return a file's name only with its cache.")
    if not cache and is_remote(source):
        with tempfile.TemporaryDirectory() as folder:
            return local_file(source, Path(folder), num_attempts, verbose).open("rb")
    path = local_file(source, None if cache_dir is None else user_path(os.fspath(cache_dir)), num_attempts, verbose)
    return str(path) if return_filename else path.open("rb")


def is_remote(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def local_file(source: str, folder: Path | None = None, attempts: int = _ATTEMPTS, verbose: bool = True) -> Path:
    """Returns the file that a path or URL names, and downloads it first if need be."""
    if source.lower().startswith("file://"):
        return Path(unquote(re.sub(r"(?i)^file://[^/]*", "", source), errors="surrogateescape"))
    if not is_remote(source):
        return user_path(source)
    name = re.sub(r"[^\w.-]", "_", source.partition("?")[0].rpartition("/")[2], flags=re.ASCII)[-80:]
    path = (folder or cache_folder("downloads")) / f"{hashlib.sha256(os.fsencode(source)).hexdigest()[:16]}-{name}"
    if not path.exists():
        if verbose:
            _log.info(f"Downloading {printable(source)}")
        path.parent.mkdir(parents=True, exist_ok=True)
        _download(source, path, attempts, verbose)
    return path


def _download(url: str, path: Path, attempts: int, verbose: bool) -> None:
    # These are imported here because run.py imports this package before any library is installed.
    import requests
    from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_incrementing

    def is_transient(error: BaseException) -> bool:
        if isinstance(error, requests.HTTPError):
            return error.response.status_code >= 500 or error.response.status_code in _RETRIED_STATUSES
        # A malformed URL raises an error that is both of these, and trying again would not help.
        return isinstance(error, OSError) and not isinstance(error, ValueError)

    retrying = Retrying(
        retry=retry_if_exception(is_transient),
        stop=stop_after_attempt(attempts),
        wait=wait_incrementing(0.5, 0.5),
        reraise=True,
    )
    try:
        for attempt in retrying:
            with attempt, requests.get(url, stream=True, timeout=(_CONNECT_SECONDS, _TIMEOUT_SECONDS)) as response:
                response.raise_for_status()
                _save(response, path, verbose)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot download {url}: {error}.") from error


def _save(response: "Response", path: Path, verbose: bool) -> None:
    """Writes the response to `path`. It refuses a web page or an empty answer, which the cache would keep for ever."""
    from dnnlib.terminal import tracked

    blocks = response.iter_content(_MIB)
    if not (first := next(blocks, b"")):
        raise ConnectionError("the server sent nothing")
    if "text/html" in response.headers.get("Content-Type", "").lower() or re.match(rb"(?i)\s*<(!doctype )?html", first):
        raise ValueError("the server sent a web page, not a file")
    more_mib = math.ceil((response.raw.length_remaining or 0) / _MIB)
    with atomic_write(path) as file:
        file.write(first)
        file.writelines(tracked(blocks, more_mib, "MiB") if more_mib and verbose else blocks)
