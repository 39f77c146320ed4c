"""Takes out of a text whatever would tell who ran the self-test, on which machine, or on which data."""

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

_REST = r"""[^\s"'`<>()\[\],;:]*"""  # of a path
_PATH = re.compile(rf"""(?<=")/[^"\n]*(?=")|(?<=')/[^'\n]*(?=')|(?<![\w>/])(?:-[IL]|~\w*|\.\.?)?/+[\w.~]{_REST}""")
_CODE_FILE = re.compile(r"[\w.+-]+\.(?:py|cc?|cpp|cuh?|h|hpp|so(?:\.\d+)*)")
_UUID = re.compile(r"(?i)([0-9a-f]{8})(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_IPV4 = re.compile(r"(?<![\d.])\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d)")
_MAYBE_IPV6 = re.compile(r"(?i)(?<!\w)[0-9a-f]*(?::[0-9a-f]*){2,}(?:%\w+)?(?!\w)")
# Names that are also words of error messages. They say nothing by themselves, and so go only where they are names.
_WORDS = {"an", "as", "at", "be", "in", "is", "it", "no", "on", "to", "card", "cuda", "gpu", "root", "torch", "user"}


@dataclass(frozen=True)
class Scrubber:
    """Removes the names of users and hosts, addresses and paths from the report's text."""

    names: dict[str, str]  # each name, with its replacement
    folders: tuple[str, ...]  # Paths under these are removed, even if they hold spaces.
    data: tuple[str, ...]  # paths of which not even a file's name stays
    cards: tuple[Card, ...]

    @classmethod
    def here(cls, data: str | None, outdir: Path, cards: Iterable[Card]) -> "Scrubber":
        host = socket.gethostname()
        users = [os.environ.get("SUDO_USER", "")]
        with suppress(OSError, KeyError):  # a container's user may have no name
            users.append(getpass.getuser())
        names = dict.fromkeys(users, "<user>") | dict.fromkeys((host, host.partition(".")[0]), "<host>")
        settings = (os.environ.get(name) for name in ("SG2_CACHE_DIR", "XDG_CACHE_HOME", "TMPDIR"))
        folders = _spellings("~", ".", str(outdir), sys.prefix, *filter(None, settings))
        return cls(names, folders, _spellings(data) if data else (), tuple(cards))

    def own_text(self, text: str) -> str:
        """Scrubs text that this program wrote, which names no users but those of other runs."""
        for holder in (str(holder) for card in self.cards for holder in card.holders):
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
                text = re.sub(start + _REST, "<data>", text)
            if path in code:
                text = re.sub(rf"{start}/(?=(?:\w+/)*{_CODE_FILE.pattern}\b)", "", text)
            text = re.sub(start, "/folder", text)  # now without spaces, so that it is found like any other path
        return text

    def _without_name(self, text: str, name: str) -> str:
        word = rf"(?<![a-z0-9<]){re.escape(name)}(?![a-z0-9])"
        if len(name) == 1 or name.lower() in _WORDS:
            word = rf"(?:(?<=[@=])|(?<=user )|(?<=host )){word}|{word}(?=@|:\d\d)"
        elif self.names[name] == "<host>":
            word += r"(?:\.[a-z0-9-]+)*"  # its domain
        kept = "|".join(re.escape(card.name) for card in self.cards) or "(?!)"  # a machine may be called p40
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
