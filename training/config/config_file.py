"""Settings as a TOML file: what --config reads, and a run folder's config.toml."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from dnnlib.errors import InputError
from dnnlib.settings import check_names, settings_of
from training.config.run_config import RunConfig

_MAX_BYTES = 1 << 16


def read_settings(path: Path) -> dict[str, Any]:
    """Returns the file's values by the names of RunConfig's fields. A key may have hyphens, as its flag does."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise InputError(f"The file may be {_MAX_BYTES >> 10} KiB at most.")
        return _by_field(tomlkit.parse(data.decode("utf-8-sig")).unwrap())
    except OSError as error:
        problem = f"Cannot read the file: {error.strerror}."
    except UnicodeDecodeError:
        problem = "A TOML file must be saved as UTF-8."
    except (TOMLKitError, RecursionError) as error:
        problem = f"It is not valid TOML: {error}. Text needs straight quotes, as in data = 'faces.zip'."
    except InputError as error:
        problem = str(error)
    raise InputError(f"--config {path}: {problem}")


def overlaid(path: Path, typed: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the file's settings, with the `typed` ones laid over them.

    A file of settings may come with someone else's run, so it cannot by itself make us execute code.
    """
    settings = read_settings(path)
    if "extend" in settings and typed.get("extend") is None:
        raise InputError(
            f"--config {path} is for a run with the extension {settings['extend']}. Code is never run unless you name "
            "it, so add --extend with that file."
        )
    return settings | dict(typed)


def settings_text(settings: Mapping[str, Any], comment: str) -> str:
    """Returns the settings as TOML, in the order of RunConfig's fields, under a comment line."""
    ordered = {name: settings[name] for name in settings_of(RunConfig) if settings.get(name) is not None}
    return f"# {comment}\n{tomlkit.dumps(ordered).rstrip()}"


def _by_field(document: dict[str, Any]) -> dict[str, Any]:
    settings = {}
    for key, value in document.items():
        name = key.lstrip("-").replace("-", "_")
        if isinstance(value, dict):
            raise InputError(f"[{key}] starts a table, but settings stand at the top level, as in gamma = 5.")
        if name in settings:
            raise InputError(f"'{name}' is given twice.")
        settings[name] = value
    check_names(RunConfig, settings)
    return settings
