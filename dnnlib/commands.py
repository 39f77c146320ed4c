"""What every command shares: one message and a defined exit status for each failure."""

import sys
from typing import NoReturn

import click

from dnnlib.errors import InputError, ReportedError
from dnnlib.text import printable_lines


def run_command(command: click.Command, name: str) -> NoReturn:
    """Run `command` on the process's arguments, and exit with the status that it returns."""
    try:
        sys.exit(command.main(prog_name=name, standalone_mode=False, help_option_names=["-h", "--help"]))
    except click.ClickException as error:
        _fail(error.format_message(), InputError.exit_status)
    except ReportedError as error:
        _fail(str(error), error.exit_status)
    except click.Abort:
        sys.exit(130)


def _fail(message: str, status: int) -> NoReturn:
    print(f"Error: {printable_lines(message)}", file=sys.stderr)
    sys.exit(status)
