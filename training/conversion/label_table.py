"""Reads `--labels`: the classes that a table gives to files.

Finds the layout of a table of labels: what separates its cells, and which columns hold the files and the classes.

Finds the files that a table's cell may mean.
"""

import collections
import csv
import functools
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from dnnlib.errors import InputError
from dnnlib.files import read_limited
from dnnlib.text import counted, decoded, first_few
from training.data.archive import naming
from training.data.labels import MAX_WIDTH, plain_name


class FileIndex:
    """Finds a file by the end of its path, or by a longer path; failing that, without case or extension."""

    def __init__(self, names: Sequence[tuple[str, str]]) -> None:
        self._by_ending = [collections.defaultdict[str, list[int]](list) for _ in range(3)]
        self._by_path = [collections.defaultdict[str, list[int]](list) for _ in range(3)]
        for place, (source, name) in enumerate(names):
            for table, form in zip(self._by_ending, self._forms(f"{source}/{name}", cut=True), strict=True):
                for ending in _endings(form):
                    table[ending].append(place)
            for table, form in zip(self._by_path, self._forms(name, cut=True), strict=True):
                table[form].append(place)
        self._sources = [source for source, _ in names]
        self._has_several_sources = len(set(self._sources)) > 1

    def matches(self, cell: str) -> list[int]:
        """The cell and the file agree in every folder that both name, so `dogs/1.png` is never `cats/1.png`."""
        for by_ending, by_path, form in zip(self._by_ending, self._by_path, self._forms(cell, cut=False), strict=True):
            if form in by_ending:
                return by_ending[form]
            if path := next((ending for ending in _endings(form) if ending in by_path), None):
                if not self._has_several_sources:  # Its folder may have had another name when the table was made.
                    return by_path[path]
                return [
                    n for n in by_path[path] if f"/{form}".casefold().endswith(f"/{self._sources[n]}/{path}".casefold())
                ]
        return []

    @staticmethod
    def _forms(name: str, cut: bool) -> tuple[str, str, str]:
        name = plain_name(name)
        bare = name.casefold().removesuffix(PurePosixPath(name).suffix.casefold() if cut else "")
        return name, name.casefold(), re.sub(r"(^|/)0+(?=[0-9]+$)", r"\1", bare)  # A spreadsheet makes 7 of 007.


def _endings(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


_DELIMITERS = "\t;|,"  # The later ones are likelier to stand within a cell.
_CLASS_HEADING = re.compile(r"(?i)labels?|class(es)?")
_FILE_HEADING = re.compile(r"(?i)file|im(age|g)|name|path|\bid\b")
_INDEX_HEADING = re.compile(r"(?i)|unnamed: ?0|index")  # as pandas and R write it
_EXTENSION = re.compile(r"\.[A-Za-z][A-Za-z0-9]{1,3}$")


class Row(NamedTuple):
    line: int
    cells: list[str]  # without the empty ones at the end

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Table:
    """The rows that name images, each with the places of the images that it could mean."""

    def __init__(self, rows: list[Row], file_column: int, index: FileIndex) -> None:
        self.file_column = file_column
        self._index = index
        found = [(row, index.matches(row.cell(file_column))) for row in rows]
        start = next(number for number, (_, places) in enumerate(found) if places)
        self.rows = [(row, places) for row, places in found if places]
        self.strays = [row.cell(file_column) or f"line {row.line}" for row, places in found[start:] if not places]
        self.columns = sorted({column for row, _ in self.rows for column, cell in enumerate(row.cells) if cell})
        self._headings = self._find_headings(rows[:start])
        first = [row.cell(0) for row in rows if row.line > self._headings.line]  # with the rows of absent images
        self._row_numbers_come_first = _counts_rows(first)

    def title(self, column: int) -> str:
        heading = self._headings.cell(column)
        return f"{column + 1} ({heading})" if heading else str(column + 1)

    def class_column(self, asked: str | None) -> int:
        """Returns the column that was asked for by its heading or number, or else the only one that can be meant."""
        others = [column for column in self.columns if column != self.file_column]
        if asked is not None:
            return self._asked_column(asked.strip(), others)
        others = [column for column in others if not self._is_index(column)]
        headings = enumerate(self._headings.cells)
        named = [column for column, text in headings if _CLASS_HEADING.fullmatch(text) and column != self.file_column]
        if len(others) < 2 and (not named or others == named):
            return others[0] if others else self.columns[-1] + 1  # Each row then lacks its class.
        self._check_widths()
        possible = named or [column for column in others if not self._only_identifies(column)]
        if len(possible) != 1:
            raise InputError(f"the classes could be in several columns. {self._choices(others)}")
        return possible[0]

    def _asked_column(self, asked: str, others: list[int]) -> int:
        self._check_widths()
        named = [column for column in others if self._headings.cell(column).casefold() == asked.casefold()]
        fitting = named or [column for column in others if str(column + 1) == asked]
        if len(fitting) != 1:
            fault = "fits several columns" if fitting else "is none of its columns of classes"
            raise InputError(f"--label-column {asked} {fault}. {self._choices(others)}")
        return fitting[0]

    def _choices(self, columns: list[int]) -> str:
        def described(column: int) -> str:
            example = next(row.cell(column) for row, _ in self.rows if row.cell(column))
            return f"{self.title(column)} with '{example[:30]}'"

        choices = first_few(list(map(described, columns)), 50) or "none"
        return f"Give --label-column with the heading or the number of one of these: {choices}"

    def _is_index(self, column: int) -> bool:
        """Says whether it is the column that pandas and R put first, whose numbers may be in any order."""
        is_unnamed = column == 0 and bool(self._headings.cells) and _INDEX_HEADING.fullmatch(self._headings.cell(0))
        return bool(is_unnamed) and 2 * sum(row.cell(0)[:1].isdecimal() for row, _ in self.rows) > len(self.rows)

    def _only_identifies(self, column: int) -> bool:
        """Says whether the column numbers the rows, or names the files a second time."""
        cells = [row.cell(column) for row, _ in self.rows]
        if column == 0 and self._row_numbers_come_first:
            return True
        return all(
            not cell.isdecimal() and self._index.matches(cell) == places
            for cell, (_, places) in zip(cells, self.rows, strict=True)
        )

    def _check_widths(self) -> None:
        """A delimiter within a cell that lacks its quotes would shift the columns."""
        width = len(self._headings.cells)
        if width and (row := next((row for row, _ in self.rows if len(row.cells) > width), None)):
            raise InputError(f"line {row.line} has {len(row.cells)} columns, but there are {width} headings")

    def _find_headings(self, above: list[Row]) -> Row:
        """Takes the widest row above the first image's, other than rows for absent images."""
        width = min(len(row.cells) for row, _ in self.rows)
        rows = [row for row in above if len(row.cells) > 1 and not _is_file_like(row.cell(self.file_column))]
        line, cells = max(rows, key=lambda row: (sum(map(bool, row.cells)) > 1, len(row.cells)), default=(0, []))
        if cells and len(cells) == width - 1 and not _FILE_HEADING.search(Row(line, cells).cell(self.file_column)):
            cells = ["", *cells]  # R and CelebA give the first column no heading.
        return Row(line, cells)


def find_table(text: str, index: FileIndex, names: Sequence[str]) -> Table:
    """Reads the text in the way in which one column names the most images."""
    best: tuple[int, list[Row], int] = 0, [], 0
    for rows in _readings(text):
        named, column = _file_column(rows, index, len(names))
        if named > best[0]:
            best = named, rows, column
        if named >= len(names):
            break
    if not best[0]:
        first = text.strip().partition("\n")[0].partition("\r")[0][:100]
        found = f"It begins '{first}'" if first else "It is empty"
        raise InputError(f"no row has both a class and the name of an image, such as {names[0]}. {found}")
    return Table(best[1], best[2], index)


def _readings(text: str) -> Iterator[list[Row]]:
    for delimiter in _DELIMITERS:
        if delimiter in text:
            yield _rows(text, delimiter)
    # Where spaces separate the cells, a name or a class may have spaces too, as in `0001 Boeing 707`.
    words = _rows(text.replace("\t", " "), " ")
    two_columns = [
        [Row(line, [" ".join(cells[:cut]), " ".join(cells[cut:])]) for line, cells in words if len(cells) > 1]
        for cut in (1, -1)
    ]
    is_ragged = len({len(row.cells) for row in words if any(map(_is_file_like, row.cells[:1])) and row.cells[1:]}) > 1
    yield from [*two_columns, words] if is_ragged else [words, *two_columns]


def _rows(text: str, delimiter: str) -> list[Row]:
    """Returns the rows that have anything."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    plain = functools.cache(_plain)  # Equal cells then share their memory too.
    rows = []
    try:
        for row in reader:
            cells = list(map(plain, row))
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append(Row(reader.line_num, cells))
    except csv.Error as error:
        raise InputError(f"line {reader.line_num} is not CSV: {error}") from None
    return rows


def _plain(cell: str) -> str:
    """Drops the marks by which a spreadsheet keeps a number as text."""
    return re.sub(r'^="(.*)"$|^\'(?=[0-9])', r"\1", cell.strip().lstrip("\ufeff"))


def _file_column(rows: list[Row], index: FileIndex, images: int) -> tuple[int, int]:
    """Returns how many images the column of files names, and that column.

    Where the images have numbers for names, a column of classes or of row numbers names some of them by chance.
    So names with an extension count first, and the numbers of the rows last.
    """
    rows = [row for row in rows if len(row.cells) > 1]
    width = max((len(row.cells) for row in rows), default=0)
    ranks = []
    for column in range(width):
        cells = [row.cell(column) for row in rows]
        found = {cell: tuple(places) for cell in set(cells) if (places := index.matches(cell))}
        named = len(set(found.values()))
        numbers = [cell for cell in cells if cell.isdecimal()]
        is_index = column == 0 and (not cells[0] or (width > 2 and _counts_rows(numbers)))
        has_extensions = any(map(_EXTENSION.search, found))
        is_likely = 2 * named > images or (named > 0 and len(set(cells)) == len(cells))
        ranks.append((has_extensions, is_likely and not is_index, named, -column))
    *_, named, column = max(ranks, default=(False, False, 0, 0))
    return named, -column


def _counts_rows(numbers: list[str]) -> bool:
    return any(numbers == [str(start + n) for n in range(len(numbers))] for start in (0, 1))


def _is_file_like(cell: str) -> bool:
    return cell.isdecimal() or bool(_EXTENSION.search(cell))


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
        classes = _classes([_plain_class(found[place]) for place in range(len(names))])
        words = sorted({one for one in classes if isinstance(one, str) and not one.isdecimal()})
        if words and any(str(one).isdecimal() for one in classes):
            notes.append(f"Warning: --labels has numbers beside {first_few(words)}, so all are taken as names.")
        return classes, notes


def _read(path: Path) -> str:
    data = read_limited(path, _MAX_MIB, "a table")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError("it is a workbook. Save it as CSV")
    return decoded(data).rstrip("\x1a")


def _plain_class(text: str) -> str:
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
