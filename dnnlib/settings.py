"""Dataclass fields that are also command-line flags, so that a setting's name, help and limits are stated once."""

import dataclasses
import difflib
import functools
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable
from typing import Any, Literal

import click

from dnnlib.commands import heading, stacked
from dnnlib.errors import InputError

# This says what may happen to a setting when a run is continued:
#   fixed           It may be repeated, but not changed.
#   retunable       It may change, which changes what is learned from then on. The run records that.
#   remembered      The run keeps its value unless a new one is given.
#   not remembered  The run does not keep it.
Continuing = Literal["fixed", "retunable", "remembered", "not remembered"]
# How a flag is typed: --name VALUE, --name A,B, --name A --name B, --name, --name [VALUE], or --name and --no-name.
Form = Literal["value", "list", "repeated", "switch", "optional value", "on/off"]


@dataclasses.dataclass(frozen=True)
class Setting:
    """How one dataclass field is typed as a flag, checked, and treated when a run is continued."""

    # The kind is a click type, or a function from the flag's text to its value. It enforces the limits.
    kind: Any
    help: str
    # This is its heading in --help.
    section: str
    continuing: Continuing
    metavar: str | None = None
    form: Form = "value"
    # This applies where the field is None, which means "not given".
    default: Any = None
    # This names the field of a training recipe that it sets.
    recipe: str | None = None
    # This is another flag for it, such as -n.
    alias: str | None = None
    # The flag, where the field cannot be named after it, as with --class.
    flag: str | None = None
    required: bool = False
    # What an "optional value" means when its flag is typed alone.
    bare_value: str = "true"


class Real(click.FloatRange):
    """A click type for a finite number within limits. NaN would pass click's own range."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


def whole_numbers(text: str, highest: int, most: int) -> list[int]:
    """Reads a flag such as 1,2,3 or 600-605, or both, into at most `most` numbers."""
    ranges = []
    for entry in text.strip().removesuffix(",").split(","):
        ends = re.fullmatch(r"\s*([0-9]{1,10})\s*(?:-\s*([0-9]{1,10})\s*)?", entry)
        if not ends or not int(ends[1]) <= int(ends[2] or ends[1]) <= highest:
            wanted = f"a number from 0 to {highest} nor a rising range such as 600-605"
            raise click.BadParameter(f"'{entry[:40]}' is neither {wanted}.")
        ranges.append(range(int(ends[1]), int(ends[2] or ends[1]) + 1))
    if sum(map(len, ranges)) > most:
        raise click.BadParameter(f"it has more than {most:,} numbers.")
    return [number for numbers in ranges for number in numbers]


def section(title: str) -> Callable[..., Any]:
    """Returns a function that makes a dataclass field in that section of --help. Its keywords are those of Setting."""

    def make_field(kind: Any, help: str, continuing: Continuing, *, value: Any = None, **details: Any) -> Any:
        kind = click.Choice(kind) if isinstance(kind, tuple) else click.BOOL if kind is bool else kind
        setting = Setting(kind, help, title, continuing, **details)
        return dataclasses.field(default=value, metadata={"setting": setting})

    return make_field


def settings_of(owner: Any) -> dict[str, Setting]:
    """Returns the settings of a dataclass, by the names of their fields."""
    return {field.name: field.metadata["setting"] for field in dataclasses.fields(owner)}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def check_names(owner: type, names: Iterable[str]) -> None:
    """Refuses a name that is no setting of that dataclass, and suggests the nearest."""
    known = settings_of(owner)
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(name.lower().replace("-", "_"), known, 1)
            hint = f"Did you mean '{nearest[0]}'?" if nearest else "The settings are the flags, with underscores."
            raise InputError(f"There is no setting '{name}'. {hint}")


def setting_named(owner: type, word: str) -> str:
    """Returns the name of the setting that `word` means. It may be typed as the flag is, with or without its dashes."""
    name = word.strip().lstrip("-").replace("-", "_")
    aliases = {setting.alias: field for field, setting in settings_of(owner).items()}
    name = aliases.get(flag_of(name), name)
    check_names(owner, [name])
    return name


def check_values(instance: Any) -> None:
    """Reads each field of a frozen dataclass as its flag would be read, and stores the plain value that results."""
    for field in dataclasses.fields(instance):
        value = getattr(instance, field.name)
        checked = field.default if value is None else read_value(field.name, field.metadata["setting"], value)
        object.__setattr__(instance, field.name, checked)


def option(owner: type, name: str, **changes: Any) -> Callable[[Any], Any]:
    """Returns click's decorator for one setting. A flag that is not given arrives as None."""
    setting = settings_of(owner)[name]
    flag = setting.flag or flag_of(name)
    details: dict[str, Any] = {"help": setting.help, "multiple": setting.form == "repeated"}
    # Newer releases of click count even a default of None as a value, so a required flag must have none.
    details |= {"required": True} if setting.required else {"default": None}
    if setting.form == "switch":
        details["is_flag"] = True
    elif setting.form == "on/off":
        flag = f"{flag}/--no-{flag[2:]}"
    else:
        details["type"] = setting.kind if isinstance(setting.kind, click.ParamType) else str
        usual = {click.IntRange: "N", Real: "X", type(click.BOOL): "BOOL"}.get(type(setting.kind))
        details["metavar"] = setting.metavar or usual
    if setting.form == "optional value":
        details |= {"is_flag": False, "flag_value": setting.bare_value}
    return click.option(*filter(None, [flag, setting.alias]), name, **details | changes)


def options(owner: type, *sections: str) -> Callable[[Any], Any]:
    """Returns click's decorator for all the settings of those sections, each section under its heading."""
    decorators = []
    for title in sections:
        decorators.append(heading(title))
        decorators += [option(owner, name) for name, setting in settings_of(owner).items() if setting.section == title]
    return stacked(*decorators)


def pass_settings(*owners: type) -> Callable[[Callable[..., int]], Callable[..., int]]:
    """Returns a decorator that hands a command one instance of each dataclass, in place of click's loose flags."""

    def decorate(function: Callable[..., int]) -> Callable[..., int]:
        @functools.wraps(function)
        def call(**flags: Any) -> int:
            return function(*(owner(**{name: flags.get(name) for name in settings_of(owner)}) for owner in owners))

        return call

    return decorate


def read_value(name: str, setting: Setting, value: object) -> Any:
    """Parses `value` as the flag's text, so that 2.5 is refused as a count, where int() would cut it to 2."""
    flag = setting.flag or flag_of(name)
    if setting.form == "repeated" and isinstance(value, tuple):
        return tuple(read_value(name, setting, one) for one in value)
    if setting.form == "list" and isinstance(value, list | tuple | range):
        # A list of one number needs a comma after it, since "2," means card 2 and "2" means two cards.
        lone_number = len(value) == 1 and str(value[0]).isdecimal()
        text = f"{value[0]}," if lone_number else ",".join(map(str, value)) or "none"
    elif isinstance(value, os.PathLike):
        text = os.fsdecode(value)
    elif isinstance(value, str | numbers.Real):
        text = str(value)
    else:
        raise InputError(f"Invalid value for '{flag}': it cannot be a {type(value).__name__}.")
    if "\0" in text:
        raise InputError(f"Invalid value for '{flag}': it holds a null character.")
    try:
        return setting.kind(text)
    except click.BadParameter as error:
        raise InputError(f"Invalid value for '{flag}': {error.message}") from None
