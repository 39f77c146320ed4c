"""Checks the manual against the code, and runs the commands that it shows.

The checks cover links, flags, source paths, quoted messages, the generated page of flags and the picture of a plan.
Without PAGE they cover every page, and also the references to pages in the source.

Each page's sh and python blocks run in order, in a scratch folder with tiny versions of the files that they name. The
metrics' weights are random. Training runs on the CPU. A command that chooses cards is only planned, on a fake driver
with seven P100s and a P40. The output lists each command with the flags that were added, or with why it did not run.
"""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import click

from dnnlib.version import SOURCE_ROOT
from tools import flag_tables, plan_picture
from tools.manual.commands import SCRIPTS, SETTINGS, flags_of
from tools.manual.pages import FLAG, Page, dangling_references
from tools.manual.scratch import Scratch, machines

# A line of the output holds a command, its outcome and a note.
_Line = Sequence[str]

_DEVELOPERS_TOOLS = ("benchmarks", "tools.check_docs", "tools.soak", "tools.first_card", "tests.support.fake_cuda")
_WORKERS = 2
# The limit is generous because CI runs this tool at low priority, beside the tests.
_BLOCK_TIMEOUT_SECONDS = 2400
# Bash does the quoting, variables and jobs. With an empty PATH it finds no program, and hands each command over
# to tools.manual.commands.
_HAND_OVER = f"""set -e
command_not_found_handle() {{ {shlex.quote(sys.executable)} -m tools.manual.commands "$@"; }}
source() {{ command_not_found_handle source "$@"; }}
.() {{ source "$@"; }}
PATH=/dev/null
"""


@click.command(help=__doc__)
@click.argument("paths", metavar="[PAGE]...", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--no-commands", is_flag=True, help="Run none of the commands. The other checks take seconds.")
def main(paths: Sequence[Path], no_commands: bool) -> None:
    manual = [Page(path) for path in (*sorted(SOURCE_ROOT.glob("*.md")), *sorted(SOURCE_ROOT.glob("docs/**/*.md")))]
    pages = [Page(path.resolve()) for path in paths] or manual
    flags = _known_flags([*manual, *pages])
    counts = Counter[str]()

    def report(title: str, lines: Sequence[_Line], faults: Iterable[str]) -> None:
        click.echo(title)
        for command, outcome, note in (*lines, *((fault, "FAILED", "") for fault in faults)):
            click.echo(f"  {outcome:8}{command}{f'  [{note}]' if note else ''}")
            counts[outcome] += 1

    results = [[] for _ in pages] if no_commands else _run_commands(pages)
    for page, lines in zip(pages, results, strict=True):
        report(os.path.relpath(page.path), lines, _faults(page, flags))
    if not paths:
        report("references in the source", [], dangling_references(SOURCE_ROOT))
    click.echo(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()) or "no faults")
    sys.exit(bool(counts["FAILED"]))


def _faults(page: Page, flags: set[str]) -> Iterator[str]:
    yield from page.faults(flags)
    if page.path == flag_tables.PAGE and not flag_tables.is_current():
        yield "the page differs from the fields of RunConfig; python -m tools.flag_tables rewrites it"


def _run_commands(pages: Sequence[Page]) -> Iterator[list[_Line]]:
    """Yields the outcomes of each page's commands, in the order of the pages."""
    with tempfile.TemporaryDirectory() as folder, _offline() as proxies, ThreadPoolExecutor(_WORKERS) as pool:
        yield from pool.map(_Runner(Path(folder), proxies).run, pages)


class _Runner:
    def __init__(self, folder: Path, proxies: dict[str, str]) -> None:
        self._folder = folder
        self._machines = machines()
        self._environment = {
            "SG2_CACHE_DIR": str(folder / "cache"),
            **{name: value for name, value in os.environ.items() if not name.startswith("CUDA_")},
            **self._machines["bare"],
            **proxies,
            "PYTHONPATH": str(SOURCE_ROOT),
            "OMP_NUM_THREADS": "1",
            "SG2_WEIGHTS_DIR": str(folder / "made/weights"),
        }
        self._scratch = Scratch(folder / "made", self._environment)

    def run(self, page: Page) -> list[_Line]:
        home = Path(tempfile.mkdtemp(dir=self._folder))
        self._scratch.furnish(home, _code(page))
        lines = [line for block in page.blocks("sh", "python") for line in self._block(block.info, block.content, home)]
        if f"pictures/{plan_picture.PICTURE.name})" in page.text and not plan_picture.is_current(self._environment):
            lines.append(("the picture of a plan is out of date", "FAILED", "python -m tools.plan_picture redraws it"))
        return lines

    def _block(self, language: str, code: str, home: Path) -> list[_Line]:
        ledger = home / ".ledger"
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        ledger.write_text("")
        settings = json.dumps({"ledger": str(ledger), "path": path, "rig": self._machines["rig"]})
        script = code if language == "sh" else f"python -c {shlex.quote(code)}"
        # Bash would find a program that is named by its path even without PATH, so a function of that name hides it.
        named = re.findall(r"(?m)^\s*([\w.-]*/[\w./-]+)", code if language == "sh" else "")
        catches = "".join(f'{name}() {{ command_not_found_handle {name} "$@"; }}\n' for name in named)
        result = subprocess.run(
            ["bash", "-c", f"{_HAND_OVER}{catches}{script}\nwait"],
            cwd=home,
            env=self._environment | {SETTINGS: settings, "GPU_PLANNER_LOCK_DIR": str(home / ".claims")},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_BLOCK_TIMEOUT_SECONDS,
        )
        lines = [json.loads(line) for line in ledger.read_text().splitlines()]
        if result.returncode and all(outcome != "FAILED" for _, outcome, _ in lines):
            lines.append((code.partition("\n")[0], "FAILED", result.stderr.strip()))
        return lines


def _code(page: Page) -> str:
    return "".join(block.content for block in page.blocks("sh", "python"))


def _known_flags(pages: Sequence[Page]) -> set[str]:
    """Returns the flags that the manual may name: the project's, those in a block that is run, and sbatch's."""
    ours = (flag for target in (*SCRIPTS.values(), *_DEVELOPERS_TOOLS) for flag in flags_of(target))
    of_sbatch = FLAG.findall((SOURCE_ROOT / "examples" / "requeue.sbatch").read_text(encoding="utf-8"))
    return {"--help", *ours, *of_sbatch, *(flag for page in pages for flag in FLAG.findall(_code(page)))}


@contextmanager
def _offline() -> Iterator[dict[str, str]]:
    """Yields proxy variables that send every download to a port of this process's own, which refuses it."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        variables = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": ""}
        yield variables | {name.upper(): value for name, value in variables.items()}


if __name__ == "__main__":
    main()
