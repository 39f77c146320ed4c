"""Removes whatever would identify the user, the machine or the data, so that a self-test's report can be shared."""

import getpass
import ipaddress
import os
import re
import socket
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dnnlib.text import printable
from dnnlib.version import SOURCE_ROOT
from gpu_planner.cards.card import Card

_REST_OF_PATH = r"""[^\s"'`<>()\[\],;:]*"""
_PATH = re.compile(
    rf"""(?<=")/[^"\n]*(?=")|(?<=')/[^'\n]*(?=')|(?<![\w>/])(?:-[IL]|~\w*|\.\.?)?/+[\w.~]{_REST_OF_PATH}"""
)
_CODE_FILE = re.compile(r"[\w.+-]+\.(?:py|cc?|cpp|cuh?|h|hpp|so(?:\.\d+)*)")
_UUID = re.compile(r"(?i)([0-9a-f]{8})(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_IPV4 = re.compile(r"(?<![\d.])\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d)")
_MAYBE_IPV6 = re.compile(r"(?i)(?<!\w)[0-9a-f]*(?::[0-9a-f]*){2,}(?:%\w+)?(?!\w)")
# A user or a host may be named like a word of an error message. Such a name is removed only where it clearly is one, as
# in root@host.
_COMMON_WORDS = {
    "an",
    "as",
    "at",
    "be",
    "in",
    "is",
    "it",
    "no",
    "on",
    "to",
    "card",
    "cuda",
    "gpu",
    "root",
    "torch",
    "user",
}


@dataclass(frozen=True)
class Scrubber:
    """Removes the names of users and hosts, addresses and paths from the report's text."""

    # This maps each name to its replacement.
    names: dict[str, str]
    # Paths under these folders are removed, even if they contain spaces.
    folders: tuple[str, ...]
    # Under these paths even the names of files are removed.
    data: tuple[str, ...]
    cards: tuple[Card, ...]

    @classmethod
    def here(cls, data: str | None, outdir: Path, cards: Iterable[Card]) -> "Scrubber":
        host = socket.gethostname()
        users = [os.environ.get("SUDO_USER", "")]
        # In a container, the user may have no name.
        with suppress(OSError, KeyError):
            users.append(getpass.getuser())
        names = dict.fromkeys(users, "<user>") | dict.fromkeys((host, host.partition(".")[0]), "<host>")
        settings = (os.environ.get(name) for name in ("SG2_CACHE_DIR", "XDG_CACHE_HOME", "TMPDIR"))
        folders = _spellings("~", ".", str(outdir), sys.prefix, *filter(None, settings))
        return cls(names, folders, _spellings(data) if data else (), tuple(cards))

    def own_text(self, text: str) -> str:
        """Scrubs text that this program wrote, which names no users but those of other runs."""
        for holder in (str(holder) for card in self.cards for holder in (*card.holders, *card.waiters)):
            text = text.replace(holder, "another run").replace(printable(holder), "another run")
        return _PATH.sub(_short_path, _UUID.sub(r"\1", self._without_known_paths(text)))

    def error_text(self, text: str) -> str:
        """Scrubs text from outside this program, which may also hold addresses and the user's or the host's name."""
        text = _MAYBE_IPV6.sub(_without_ipv6, _IPV4.sub("<address>", self.own_text(text)))
        for name in sorted(filter(None, self.names), key=len, reverse=True):
            text = self._without_name(text, name)
        return text

    def _without_known_paths(self, text: str) -> str:
        """Replaces the known paths, longest first. Code keeps the end of its path, which is the same for everybody."""
        code = _spellings(str(SOURCE_ROOT), *map(sysconfig.get_path, ("purelib", "platlib", "stdlib")))
        for path in sorted({*code, *self.folders, *self.data}, key=len, reverse=True):
            start = rf"(?:-[IL]|(?<![\w/])){re.escape(path)}(?![\w-])"
            if path in self.data:
                text = re.sub(start + _REST_OF_PATH, "<data>", text)
            if path in code:
                text = re.sub(rf"{start}/(?=(?:\w+/)*{_CODE_FILE.pattern}\b)", "", text)
            # The placeholder has no spaces, so the general pattern for paths will match it and all that follows.
            text = re.sub(start, "/folder", text)
        return text

    def _without_name(self, text: str, name: str) -> str:
        word = rf"(?<![a-z0-9<]){re.escape(name)}(?![a-z0-9])"
        if len(name) == 1 or name.lower() in _COMMON_WORDS:
            word = rf"(?:(?<=[@=])|(?<=user )|(?<=host )){word}|{word}(?=@|:\d\d)"
        elif self.names[name] == "<host>":
            # This takes in the host's domain too.
            word += r"(?:\.[a-z0-9-]+)*"
        # The cards' names are kept, even on a machine that is named after one, such as p40.
        kept = "|".join(re.escape(card.name) for card in self.cards) or "(?!)"
        return re.sub(rf"(?i)({kept})|{word}", lambda match: match[1] or self.names[name], text)


def _spellings(*paths: str) -> tuple[str, ...]:
    found = {form(os.path.expanduser(path)) for path in paths for form in (os.path.abspath, os.path.realpath)}
    return tuple(found - {"/"})


def _short_path(match: re.Match[str]) -> str:
    path = match[0]
    name = match[0].rpartition("/")[2]
    if re.fullmatch(r"/dev/(shm|nvidia[\w-]*)(/nccl-\w+)?\.?", path):
        return path
    return f"<path>/{name}" if _CODE_FILE.fullmatch(name) else "<path>"


def _without_ipv6(match: re.Match[str]) -> str:
    """Hides a match that is an IPv6 address, perhaps with a port or a colon after it. Times and C++ names stay."""
    for candidate in (match[0], match[0].rpartition(":")[0]):
        with suppress(ValueError):
            ipaddress.IPv6Address(candidate)
            return "<address>" + match[0].removeprefix(candidate)
    return match[0]
