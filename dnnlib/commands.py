"""What every command shares: the form of its help, and one message and a defined exit status for each failure.

Help should appear at once, so a command's module does not import torch or NumPy until the command runs.
"""

import errno
import functools
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import click

from dnnlib.errors import InputError, ReportedError
from dnnlib.files import user_path
from dnnlib.spelling import as_typed
from dnnlib.terminal import Terminal, subscribed, write
from dnnlib.text import first_few, printable_lines
from dnnlib.version import VERSION

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Heading(click.Option):
    """Marks where a section of the help begins. It cannot be typed."""

    def add_to_parser(self, parser: Any, ctx: click.Context) -> None:
        pass


class Command(click.Command):
    """A command whose help groups the flags by `heading`, and ends with the examples after \\b in its docstring.

    Flags may be typed with underscores. A repeated flag normally overrides the earlier one. The flags in `once` are
    refused if repeated with different values: they name inputs, so the user most likely meant all of them to be used.
    """

    def __init__(self, *arguments: Any, once: Sequence[str] = (), **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._once = once
        self.context_settings["token_normalize_func"] = _with_hyphens
        self.context_settings["help_option_names"] = ["-h", "--help"]
        self.help, _, self._examples = inspect.cleandoc(self.help or "").partition("\n\b\n")
        heading("About")(self)
        click.version_option(VERSION, message="stylegan2-hetero %(version)s")(self)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words = [part for word in args for part in (word.split("=", 1) if word.startswith("--") else [word])]
        for flag in self._once:
            values = list(dict.fromkeys(value for name, value in pairwise(words) if _with_hyphens(name) == flag))
            if len(values) > 1:
                raise InputError(f"{flag} takes one value, and has been given {len(values)}: {first_few(values)}.")
        return super().parse_args(ctx, args)

    def get_help(self, ctx: click.Context) -> str:
        return as_typed(super().get_help(ctx))

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        title = "Options"
        sections = dict[str, list[tuple[str, str]]]()
        for parameter in self.get_params(ctx):
            if isinstance(parameter, _Heading):
                title = parameter.help or ""
            elif isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                sections.setdefault(title, []).append(row)
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            formatter.write(self._examples)


def _with_hyphens(word: str) -> str:
    return word.replace("_", "-")


class Group(click.Group, Command):
    command_class = Command


def heading(title: str) -> Callable[[_Function], _Function]:
    """Returns a decorator that starts a section of the help. It goes above the section's first flag."""
    return click.option(f"--{title.lower().replace(' ', '-')}-section", cls=_Heading, help=title, expose_value=False)


def stacked(*decorators: Callable[[Any], Any]) -> Callable[[_Function], _Function]:
    """Combines the decorators of several flags and headings into one."""
    return lambda function: functools.reduce(lambda inner, decorator: decorator(inner), reversed(decorators), function)


def path_flag(text: str) -> Path:
    """Converts a flag's text to a path, with ~ expanded."""
    # An unset shell variable gives an empty text, which would otherwise mean the current folder.
    if not text:
        raise click.BadParameter("it is empty.")
    return user_path(text)


def run_command(command: click.Command, name: str) -> NoReturn:
    """Runs `command` on the process's arguments, and exits with the status that it returns.

    `name` is how the command is typed in a checkout, such as "train.py".
    """
    try:
        with subscribed(Terminal()):
            sys.exit(command.main(prog_name=as_typed(name), standalone_mode=False, max_content_width=120))
    except click.ClickException as error:
        _fail(error.format_message(), InputError.exit_status)
    except ReportedError as error:
        _fail(str(error), error.exit_status)
    except click.Abort:
        sys.exit(130)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        # Python would try to flush stdout again at exit, and print a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        _fail(f"Cannot write {error.filename or 'the output'}: {error.strerror}.", 1)


def _fail(message: str, status: int) -> NoReturn:
    write(sys.stderr, f"Error: {printable_lines(message)}\n")
    sys.exit(status)
