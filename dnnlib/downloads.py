"""Files named by a path or a URL."""

import hashlib
import math
import os
import re
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO
from urllib.parse import unquote

from dnnlib.errors import InputError
from dnnlib.files import atomic_write, cache_folder, user_path
from dnnlib.text import printable
from dnnlib.tracking import tracked

if TYPE_CHECKING:
    from http.client import HTTPResponse

_ATTEMPTS = 3
_TIMEOUT_SECONDS = 60
_TRY_LATER = (408, 429)  # besides the server's own errors, from 500
_MIB = 1 << 20


def open_url(url: str | os.PathLike[str]) -> BinaryIO:
    """Open a path or URL for reading in binary. A download is kept in the cache."""
    return local_file(os.fspath(url)).open("rb")


def is_remote(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def local_file(source: str) -> Path:
    """The file that a path or URL names, downloaded first if need be."""
    if source.lower().startswith("file://"):
        return Path(unquote(re.sub(r"(?i)^file://[^/]*", "", source), errors="surrogateescape"))
    if not is_remote(source):
        return user_path(source)
    name = re.sub(r"[^\w.-]", "_", source.partition("?")[0].rpartition("/")[2], flags=re.ASCII)[-80:]
    path = cache_folder("downloads") / f"{hashlib.sha256(os.fsencode(source)).hexdigest()[:16]}-{name}"
    if not path.exists():
        print(f"Downloading {printable(source)}", file=sys.stderr)
        _download(source, path)
    return path


def _download(url: str, path: Path) -> None:
    # Imported here because they cost every command 30 ms otherwise.
    from http.client import HTTPException, InvalidURL
    from urllib.error import HTTPError
    from urllib.request import urlopen

    for attempt in range(1, _ATTEMPTS + 1):
        try:
            with urlopen(url, timeout=_TIMEOUT_SECONDS) as response, atomic_write(path) as file:
                _copy(response, file)
            return
        except (OSError, HTTPException, ValueError) as error:
            refused = isinstance(error, HTTPError) and error.code < 500 and error.code not in _TRY_LATER
            if refused or isinstance(error, ValueError | InvalidURL) or attempt == _ATTEMPTS:
                raise InputError(f"Cannot download {url}: {error}.") from error
            time.sleep(attempt / 2)


def _copy(response: "HTTPResponse", file: BinaryIO) -> None:
    """Whatever is kept in the cache is used for ever, so a page, part of a file or nothing must not be."""
    file.write(head := response.read(64))
    if response.headers.get_content_type() == "text/html" or re.match(rb"(?i)\s*<(!doctype )?html", head):
        raise ValueError("the server sent a web page, not a file")
    blocks = iter(lambda: response.read(_MIB), b"")
    file.writelines(tracked(blocks, math.ceil(response.length / _MIB), "MiB") if response.length else blocks)
    if response.length:
        raise ConnectionError(f"the connection closed with {response.length:,} bytes to go")
    if not head:
        raise ConnectionError("the server sent nothing")
