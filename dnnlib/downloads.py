"""Files named by a path or a URL."""

import hashlib
import os
import re
import shutil
import sys
import time
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote, urlsplit

from dnnlib.errors import InputError
from dnnlib.files import atomic_write, cache_folder
from dnnlib.text import printable

_ATTEMPTS = 3
_TIMEOUT_SECONDS = 60


def open_url(url: str | os.PathLike[str]) -> BinaryIO:
    """Open a path or URL for reading in binary. A download is kept in the cache."""
    return local_file(os.fspath(url)).open("rb")


def is_remote(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def local_file(source: str) -> Path:
    """The file that a path or URL names, downloaded first if need be."""
    if source.lower().startswith("file://"):
        return Path(unquote(urlsplit(source).path))
    if not is_remote(source):
        return Path(os.path.expanduser(source))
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
                if response.headers.get_content_type() == "text/html":
                    raise ValueError("the server sent a web page, not a file")
                shutil.copyfileobj(response, file)
                if response.length:
                    raise ConnectionError(f"the connection closed with {response.length:,} bytes to go")
            return
        except (OSError, HTTPException, ValueError) as error:
            final = isinstance(error, ValueError | InvalidURL) or (isinstance(error, HTTPError) and error.code < 500)
            if final or attempt == _ATTEMPTS:
                raise InputError(f"Cannot download {url}: {error}.") from error
            time.sleep(attempt / 2)
