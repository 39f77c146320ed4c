"""Writes the manual's page of train.py's flags from the fields of RunConfig, so that it cannot omit or misstate one."""

import click

from dnnlib.settings import Continuing, Setting, option, settings_of
from dnnlib.version import SOURCE_ROOT
from training.config.run_config import SECTIONS, RunConfig

PAGE = SOURCE_ROOT / "docs/reference/flags.md"

# Each rule's name in the tables, and what it means.
_RULES: dict[Continuing, tuple[str, str]] = {
    "fixed": ("Fixed", "You may repeat the run's value, but not change it"),
    "retunable": ("May change", "A new value [changes what is learned](resuming.md#changing-settings) from then on"),
    "remembered": ("Remembered", "The run keeps its value unless you give a new one"),
    "not remembered": ("Not remembered", "It applies to one command only, so give it again if you still want it"),
}
_INTRODUCTION = """\
<!-- `python -m tools.flag_tables` writes this page from the fields of RunConfig. Edit those instead. -->

# Flags of train.py

Each flag is also a key in a [`--config` file](training.md#settings-in-a-file) and a keyword of
[`training.train`](python.md). A `BOOL` is 1 or 0, as in `--mirror 1`.

The last column of each table says what happens to the flag when you [continue a run](resuming.md#continuing):
"""


def page() -> str:
    """Returns the text of the page."""
    parts = [_INTRODUCTION, _table(("When continuing", "Meaning"), *_RULES.values())]
    for section in SECTIONS:
        rows = [_row(name, setting) for name, setting in settings_of(RunConfig).items() if setting.section == section]
        parts += [f"## {section}\n", _table(("Flag", "Meaning", "When continuing"), *rows)]
    return "\n".join(parts)


def is_current() -> bool:
    return PAGE.read_text(encoding="utf-8") == page()


def _row(name: str, setting: Setting) -> tuple[str, str, str]:
    return _usage(name), setting.help, _RULES[setting.continuing][0]


def _usage(name: str) -> str:
    """Returns the flag with its value and its other spellings, as --help shows them."""
    [flag] = option(RunConfig, name)(click.Command(name)).params
    spellings = [*flag.opts, *flag.secondary_opts]
    if not flag.is_flag:
        spellings[0] += f" {flag.metavar or '|'.join(flag.type.choices)}"
    return ", ".join(f"`{spelling}`" for spelling in spellings)


def _table(headings: tuple[str, ...], *rows: tuple[str, ...]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in (headings, *rows)]
    lines.insert(1, " | ".join(["---"] * len(headings)))
    return "".join(f"| {line} |\n" for line in lines)


@click.command(help=__doc__)
def main() -> None:
    PAGE.write_text(page(), encoding="utf-8")


if __name__ == "__main__":
    main()
