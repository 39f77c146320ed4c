"""Reads `--labels`: the classes that a table gives to files."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from dnnlib.errors import InputError
from dnnlib.files import read_limited
from dnnlib.text import counted, decoded, first_few
from training.conversion.file_index import FileIndex
from training.conversion.table import find_table
from training.data.archive import naming
from training.data.labels import MAX_WIDTH

_MAX_MIB = 256
_NUMBER = re.compile(r"([0-9]{1,9})(?:[.,]0{1,2})?")  # A spreadsheet may show 3 as 3.0 or 3,00.
_NO_VALUE = re.compile(r"(?i)|#N/A|#\S+[!?]|N/A|NULL|NaN|-?inf")


def read_label_file(
    path: Path, files: Sequence[tuple[str, str]], column: str | None
) -> tuple[list[int | str], list[str]]:
    """Returns the classes, as all numbers or all names, and any notes. Each file is a source and a name within it."""
    names = [f"{source}/{name}" for source, name in files]
    with naming(f"--labels {path}"):
        table = find_table(_read(path), FileIndex(files), names)
        classes_at = table.class_column(column)
        found: dict[int, str] = {}
        for row, places in table.rows:
            name, label = row.cell(table.file_column), row.cell(classes_at)
            if len(places) > 1:
                raise InputError(f"line {row.line}: {name} could be {first_few([names[place] for place in places])}")
            if _NO_VALUE.fullmatch(label):
                raise InputError(f"line {row.line} gives {name} no class")
            if found.setdefault(places[0], label) != label:
                raise InputError(f"line {row.line} gives {name} a second class")
        if missing := [name for place, name in enumerate(names) if place not in found]:
            raise InputError(
                f"column {table.title(table.file_column)} does not name {counted(len(missing), 'image')}: "
                f"{first_few(missing, 20)}. Each image needs a row"
            )
        notes = []
        if len(table.columns) > 2 and column is None:
            notes.append(f"--labels: took the classes from column {table.title(classes_at)}.")
        if strays := table.strays:
            notes.append(f"--labels: {counted(len(strays), 'row')} named no image: {first_few(strays)}.")
        classes = _classes([_plain(found[place]) for place in range(len(names))])
        words = sorted({one for one in classes if isinstance(one, str) and not one.isdecimal()})
        if words and any(str(one).isdecimal() for one in classes):
            notes.append(f"Warning: --labels has numbers beside {first_few(words)}, so all are taken as names.")
        return classes, notes


def _read(path: Path) -> str:
    data = read_limited(path, _MAX_MIB, "a table")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError("it is a workbook. Save it as CSV")
    return decoded(data).rstrip("\x1a")


def _plain(text: str) -> str:
    """Drops what a spreadsheet does not show, and makes wide digits and letters ordinary ones."""
    return " ".join(unicodedata.normalize("NFKC", text).replace("\0", "").split())


def _classes(texts: list[str]) -> list[int | str]:
    kinds = sorted(set(texts))
    numbers = {text: int(found[1]) for text in kinds if (found := _NUMBER.fullmatch(text))}
    if len(numbers) == len(kinds) and max(numbers.values()) < MAX_WIDTH:
        return [numbers[text] for text in texts]
    if odd := [text for text in kinds if re.fullmatch(r"[-+]?[0-9][0-9.,eE+ ]*", text) and text not in numbers]:
        raise InputError(f"a class must be a name or a whole number from 0, and {odd[0]} is neither")
    spellings: dict[str, str] = {}
    for name in kinds:
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise InputError(f"the classes '{other}' and '{name}' differ only in case. Spell them alike, or apart")
    return list(texts)
