"""RunConfig's fields as the flags of train.py, which a sweep takes too."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from dnnlib.commands import Command, path_flag, stacked
from dnnlib.errors import InputError
from dnnlib.settings import options
from training.config.run_config import SECTIONS, RunConfig

# These flags name inputs, so a second one is refused where any other would overrule the first.
GIVEN_ONCE = ("--data", "--extend")

_Command = TypeVar("_Command", bound=Callable[..., Any])


def _refuse_topk(_: click.Context, __: click.Parameter, value: str | None) -> None:
    if value is not None:
        raise InputError("--topk is not supported. In the fork that has it, it rarely has any effect: drop it.")


def train_flags(command: _Command) -> _Command:
    """Gives a click command, or its function, all the flags of train.py."""
    add_flags: Callable[[_Command], _Command] = stacked(
        options(RunConfig, SECTIONS[0]),
        click.option("--config", type=path_flag, metavar="FILE", help="A TOML file of settings, which flags overrule."),
        options(RunConfig, *SECTIONS[1:]),
        click.option("--topk", hidden=True, expose_value=False, callback=_refuse_topk),
    )
    return add_flags(command)


def parse_train_flags(words: Sequence[str]) -> dict[str, Any]:
    """Returns the settings that those flags give, by name, and any --config file under "config"."""
    command = train_flags(Command("train.py", once=GIVEN_ONCE))
    parsed = command.make_context("train.py", list(words)).params
    return {name: value for name, value in parsed.items() if value is not None}
