"""The checks that run no command: a page's links, flags, paths and messages, and the source's references to pages."""

import ast
import re
import subprocess
from collections.abc import Collection, Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt
from markdown_it.token import Token

from dnnlib.version import SOURCE_ROOT

FLAG = re.compile(r"(?<![\w-])--[a-z][a-zA-Z0-9]*(?:-[a-z0-9]+)*")

# A block in any other language, such as bash, could hold commands that nothing runs.
_LANGUAGES = ("sh", "python", "json", "markdown", "text", "")
_SOURCE_PATH = re.compile(r"`((?:benchmarks|dnnlib|gpu_planner|metrics|tests|tools|torch_utils|training)/[\w/.]*)`")
_REFERENCE = re.compile(r"(?<![\w/.-])docs/[\w/-]+\.md(?:#[\w-]+)?")
_SOURCES = ("run.py", *(f"{name}/**/*.py" for name in ("dnnlib", "gpu_planner", "metrics", "torch_utils", "training")))


class Page:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.text = path.read_text(encoding="utf-8")
        self._tokens = MarkdownIt().enable("table").parse(self.text)

    def blocks(self, *languages: str) -> list[Token]:
        return [token for token in self._tokens if token.type == "fence" and token.info in languages]

    def faults(self, flags: Collection[str]) -> Iterator[str]:
        for token in self._tokens:
            if token.type == "fence" and token.info not in _LANGUAGES:
                yield f"a block of {token.info} is not checked; call it sh, python or text"
            for child in token.children or ():
                if (link := child.attrs.get("href") or child.attrs.get("src")) and not _resolves(str(link), self.path):
                    yield f"{link} leads nowhere"
        yield from (f"no command has {flag}" for flag in sorted(set(FLAG.findall(self.text)) - set(flags)))
        for path in sorted(set(_SOURCE_PATH.findall(self.text))):
            if not (SOURCE_ROOT / path).exists():
                yield f"the source has no {path}"
        if self.path.name == "troubleshooting.md":
            source = _strings_in_source()
            yield from (f"nothing prints '{words}'" for words in self._quoted_messages() if words not in source)

    def anchors(self) -> list[str]:
        """Returns the anchors of the page's headings, as GitHub makes them."""
        return [
            re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in self._text_after("heading_open", 1)
        ]

    def _quoted_messages(self) -> list[str]:
        """Returns the code spans in each table's first column."""
        return [words for cell in self._text_after("tr_open", 2) for words in re.findall(r"`(.+?)`", cell)]

    def _text_after(self, kind: str, distance: int) -> list[str]:
        return [self._tokens[n + distance].content for n, token in enumerate(self._tokens) if token.type == kind]


def dangling_references(root: Path) -> Iterator[str]:
    """Yields a fault for each page or heading that does not exist, but that a file tracked by git names."""
    # Links in Markdown are relative to their page, and Page.faults checks those.
    command = ["git", "ls-files", "-z", "--", ".", ":!*.md"]
    for name in filter(None, subprocess.check_output(command, cwd=root, text=True).split("\0")):
        if (root / name).is_file():
            for reference in _REFERENCE.findall((root / name).read_text(encoding="utf-8", errors="replace")):
                if not _resolves(reference, root / "README.md"):
                    yield f"{name} names {reference}, which does not exist"


def _resolves(link: str, page: Path) -> bool:
    """Says whether a link on that page leads to a file, and to a heading if it names one. URLs are not followed."""
    url = urlsplit(link)
    if url.scheme:
        return True
    target = page.parent / unquote(url.path) if url.path else page
    return target.exists() and (not url.fragment or url.fragment in Page(target).anchors())


def _strings_in_source() -> str:
    trees = (ast.parse(path.read_bytes()) for pattern in _SOURCES for path in SOURCE_ROOT.glob(pattern))
    return "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
