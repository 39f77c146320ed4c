"""Reads `--labels`: a table that gives each image its class.

Tables come with any delimiter, with titles and headings or without, and with their columns in any order. What all have
in common is that one column names the images. So the layout is found by comparing the cells with the files that exist.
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

from dnnlib.decoding import decoded
from dnnlib.errors import InputError
from dnnlib.files import read_limited
from dnnlib.text import counted, first_few
from training.data.archive import naming
from training.data.labels import MAX_WIDTH, plain_name

_MAX_MIB = 256
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# These are tried in order, since the later ones are likelier to stand within a cell.
_DELIMITERS = "\t;|,"
_CLASS_HEADING = re.compile(r"(?i)labels?|class(es)?")
_FILE_HEADING = re.compile(r"(?i)file|im(age|g)|name|path|\bid\b")
# pandas and R write the row numbers first, under one of these headings or under none.
_INDEX_HEADING = re.compile(r"(?i)|unnamed: ?0|index")
_EXTENSION = re.compile(r"\.[A-Za-z][A-Za-z0-9]{1,3}$")
# A spreadsheet may show 3 as 3.0 or 3,00.
_CLASS_NUMBER = re.compile(r"([0-9]{1,9})(?:[.,]0{1,2})?")
_MISSING_VALUE = re.compile(r"(?i)|#N/A|#\S+[!?]|N/A|NULL|NaN|-?inf")


def read_label_file(
    path: Path, files: Sequence[tuple[str, str]], column: str | None
) -> tuple[list[int | str], list[str]]:
    """Returns the class of each file, as all numbers or all names, and any notes for the user.

    A file is given as its source and its name within that. `column` is the value of --label-column.
    """
    index = _FileIndex(files)
    with naming(f"--labels {path}"):
        table = _find_table(_read_text(path, files), index)
        class_column = table.class_column(column)
        classes = _parse_classes(table.labels(class_column))
    notes = []
    if table.width > 2 and column is None:
        notes.append(f"--labels: took the classes from column {table.title(class_column)}.")
    if strays := table.strays:
        notes.append(f"--labels: {counted(len(strays), 'row')} named no image: {first_few(strays)}.")
    if len(set(classes)) == len(classes) > 2:
        notes.append(f"Warning: column {table.title(class_column)} of --labels gives every image a class of its own.")
    words = sorted({one for one in classes if isinstance(one, str) and not one.isdecimal()})
    if words and any(str(one).isdecimal() for one in classes):
        notes.append(f"Warning: --labels has numbers beside {first_few(words)}, so all are taken as names.")
    return classes, notes


def _read_text(path: Path, files: Sequence[tuple[str, str]]) -> str:
    data = read_limited(path, _MAX_MIB, "a table")
    if data.startswith(_WORKBOOK_SIGNATURES):
        raise InputError("it is a workbook. Save it as CSV")
    # The table must name every image, so a name that is not ASCII tells its code page.
    stems = (PurePosixPath(plain_name(name)).stem for _, name in files if not name.isascii())
    expected = max((stem for stem in stems if not stem.isascii()), key=len, default="")
    # DOS programs end a file with Ctrl-Z.
    return decoded(data, f"--labels {path}", expected).rstrip("\x1a")


class _FileIndex:
    """Finds the images that a cell may mean. An image is known by its position in `names`."""

    def __init__(self, files: Sequence[tuple[str, str]]) -> None:
        self.names = [f"{source}/{name}" for source, name in files]
        self._sources = [source for source, _ in files]
        self._has_several_sources = len(set(self._sources)) > 1
        # Each list has one dictionary for each of the `_spellings`.
        self._by_ending = [collections.defaultdict[str, list[int]](list) for _ in range(3)]
        self._by_name = [collections.defaultdict[str, list[int]](list) for _ in range(3)]
        for image, (source, name) in enumerate(files):
            for found, spelling in zip(self._by_ending, _spellings(f"{source}/{name}", is_file=True), strict=True):
                for ending in _endings(spelling):
                    found[ending].append(image)
            for found, spelling in zip(self._by_name, _spellings(name, is_file=True), strict=True):
                found[spelling].append(image)

    def matches(self, cell: str) -> list[int]:
        """Returns the images whose paths end with the cell, or else those whose names the cell ends with.

        The two must agree in every folder that both name, so `dogs/1.png` is never `cats/1.png`.
        """
        for by_ending, by_name, spelling in zip(self._by_ending, self._by_name, _spellings(cell), strict=True):
            if spelling in by_ending:
                return by_ending[spelling]
            if name := next((ending for ending in _endings(spelling) if ending in by_name), None):
                # A lone source may have had another name when the table was made. Several must be told apart.
                if not self._has_several_sources:
                    return by_name[name]
                path = f"/{spelling}".casefold()
                return [image for image in by_name[name] if path.endswith(f"/{self._sources[image]}/{name}".casefold())]
        return []


def _spellings(name: str, is_file: bool = False) -> tuple[str, str, str]:
    """Returns a name as it is, then without case, then also without a file's extension and any leading zeros.

    The last is for tables that leave out the extension, in which a spreadsheet turns 007 into 7.
    """
    name = plain_name(name)
    stem = name.casefold().removesuffix(PurePosixPath(name).suffix.casefold() if is_file else "")
    return name, name.casefold(), re.sub(r"(^|/)0+(?=[0-9]+$)", r"\1", stem)


def _endings(path: str) -> list[str]:
    """Returns a/b/c, b/c and c for a/b/c."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


class _Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class _Table:
    """A table whose column of file names is known. Titles, notes and totals are left out, since they name no image."""

    def __init__(self, rows: list[_Row], file_column: int, index: _FileIndex) -> None:
        self._file_column = file_column
        self._index = index
        matched = [(row, index.matches(row.cell(file_column))) for row in rows]
        start = next(number for number, (_, images) in enumerate(matched) if images)
        self._rows = [(row, images) for row, images in matched if images]
        self.strays = [row.cell(file_column) or f"line {row.line}" for row, images in matched[start:] if not images]
        self._headings = self._find_headings(rows[:start])
        filled = {column for row, _ in self._rows for column, cell in enumerate(row.cells) if cell}
        self.width = len(filled | {column for column, heading in enumerate(self._headings.cells) if heading})
        self._other_columns = sorted(filled - {file_column})
        self._first_column_counts = _counts_up([row.cell(0) for row in rows if row.line > self._headings.line])

    def title(self, column: int) -> str:
        heading = self._headings.cell(column)
        return f"{column + 1} ({heading})" if heading else str(column + 1)

    def class_column(self, asked: str | None) -> int:
        """Returns the column that was asked for, or the one headed label or class, or the only possible one."""
        if asked is not None:
            return self._asked_column(asked.strip())
        others = [column for column in self._other_columns if not self._is_dataframe_index(column)]
        if len(others) > 1:
            self._check_widths()
        headed = [column for column, heading in enumerate(self._headings.cells) if _CLASS_HEADING.fullmatch(heading)]
        possible = [column for column in headed if column != self._file_column] or [
            column for column in others if self.width == 2 or not self._only_identifies(column)
        ]
        if len(possible) == 1:
            return possible[0]
        if not possible and len(others) < 2:
            row, _ = self._rows[0]
            raise InputError(f"line {row.line} gives {row.cell(self._file_column)} no class")
        raise InputError(f"the classes could be in several columns. {self._choices(others)}")

    def labels(self, column: int) -> list[str]:
        """Returns each image's cell in that column. Every image must have exactly one."""
        names = self._index.names
        labels: dict[int, str] = {}
        for row, images in self._rows:
            name, label = row.cell(self._file_column), row.cell(column)
            if len(images) > 1:
                raise InputError(f"line {row.line}: {name} could be {first_few([names[image] for image in images])}")
            if _MISSING_VALUE.fullmatch(label):
                raise InputError(f"line {row.line} gives {name} no class")
            if labels.setdefault(images[0], label) != label:
                raise InputError(f"line {row.line} gives {name} a second class")
        if missing := [name for image, name in enumerate(names) if image not in labels]:
            raise InputError(
                f"column {self.title(self._file_column)} does not name {counted(len(missing), 'image')}: "
                f"{first_few(missing, 20)}. Each image needs a row"
            )
        return [labels[image] for image in range(len(names))]

    def _find_headings(self, above: list[_Row]) -> _Row:
        """Returns the widest row above the first image's, other than the rows of images that are absent."""
        rows = [row for row in above if len(row.cells) > 1 and not _is_file_like(row.cell(self._file_column))]
        headings = max(rows, key=lambda row: (sum(map(bool, row.cells)) > 1, len(row.cells)), default=_Row(0, []))
        is_one_short = len(headings.cells) + 1 == min(len(row.cells) for row, _ in self._rows)
        # R and CelebA give the first column no heading.
        if headings.cells and is_one_short and not _FILE_HEADING.search(headings.cell(self._file_column)):
            return _Row(headings.line, ["", *headings.cells])
        return headings

    def _asked_column(self, asked: str) -> int:
        self._check_widths()
        columns = self._other_columns
        by_heading = [column for column in columns if self._headings.cell(column).casefold() == asked.casefold()]
        fitting = by_heading or [column for column in columns if str(column + 1) == asked]
        if len(fitting) != 1:
            fault = "fits several columns" if fitting else "is none of its columns of classes"
            raise InputError(f"--label-column {asked} {fault}. {self._choices(columns)}")
        return fitting[0]

    def _choices(self, columns: list[int]) -> str:
        def described(column: int) -> str:
            example = next(row.cell(column) for row, _ in self._rows if row.cell(column))
            return f"{self.title(column)} with '{example[:30]}'"

        choices = first_few(list(map(described, columns)), 50) or "none"
        return f"Give --label-column with the heading or the number of one of these: {choices}"

    def _is_dataframe_index(self, column: int) -> bool:
        """Says whether it is the column that pandas and R put first, whose numbers may be in any order."""
        if column != 0 or not self._headings.cells or not _INDEX_HEADING.fullmatch(self._headings.cell(0)):
            return False
        return 2 * sum(row.cell(0)[:1].isdecimal() for row, _ in self._rows) > len(self._rows)

    def _only_identifies(self, column: int) -> bool:
        """Says whether the column numbers the rows, or names the images a second time."""
        return (column == 0 and self._first_column_counts) or all(
            not row.cell(column).isdecimal() and self._index.matches(row.cell(column)) == images
            for row, images in self._rows
        )

    def _check_widths(self) -> None:
        """Refuses a row that is wider than the headings: a delimiter within a cell has shifted its columns."""
        width = len(self._headings.cells)
        if width and (row := next((row for row, _ in self._rows if len(row.cells) > width), None)):
            raise InputError(f"line {row.line} has {len(row.cells)} columns, but there are {width} headings")


def _find_table(text: str, index: _FileIndex) -> _Table:
    """Splits the text into cells in the way that lets one column name the most images."""
    most_named, best_rows, best_column = 0, [], 0
    for rows in _ways_to_split(text):
        named, column = _find_file_column(rows, index)
        if named > most_named:
            most_named, best_rows, best_column = named, rows, column
        if named >= len(index.names):
            break
    if not most_named:
        first = text.strip().partition("\n")[0].partition("\r")[0][:100]
        found = f"It begins '{first}'" if first else "It is empty"
        raise InputError(f"no row has both a class and the name of an image, such as {index.names[0]}. {found}")
    return _Table(best_rows, best_column, index)


def _ways_to_split(text: str) -> Iterator[list[_Row]]:
    """Yields the rows for each delimiter that the text may have.

    csv.Sniffer cannot choose here. It goes by how regular the lines are, so it gives up on a title or an optional
    column, and takes a decimal comma for the delimiter.
    """
    for delimiter in _DELIMITERS:
        if delimiter in text:
            yield _split(text, delimiter)
    # Where spaces separate the cells, a name or a class may have spaces too, as in `0001 Boeing 707`. The table then
    # has two columns, which part after the first word or before the last. Rows of unequal length are a sign of that.
    words = _split(text.replace("\t", " "), " ")
    two_columns = [
        [_Row(line, [" ".join(cells[:cut]), " ".join(cells[cut:])]) for line, cells in words if len(cells) > 1]
        for cut in (1, -1)
    ]
    lengths = {len(cells) for _, cells in words if len(cells) > 1 and _is_file_like(cells[0])}
    yield from [*two_columns, words] if len(lengths) > 1 else [words, *two_columns]


def _split(text: str, delimiter: str) -> list[_Row]:
    """Returns the rows that are not empty, without the empty cells at their ends."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    # The cache also lets equal cells share their memory.
    plain_cell = functools.cache(_plain_cell)
    rows = []
    try:
        for row in reader:
            cells = list(map(plain_cell, row))
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append(_Row(reader.line_num, cells))
    except csv.Error as error:
        raise InputError(f"line {reader.line_num} is not CSV: {error}") from None
    return rows


def _plain_cell(cell: str) -> str:
    """Drops the marks that keep a number as text in a spreadsheet, and the byte-order marks of joined files."""
    return re.sub(r'^="(.*)"$|^\'(?=[0-9])', r"\1", cell.strip().lstrip("\ufeff"))


def _find_file_column(rows: list[_Row], index: _FileIndex) -> tuple[int, int]:
    """Returns how many images the column of file names has, and that column.

    Where the images have numbers for names, a column of classes or of row numbers names some of them by chance. So
    the count alone does not decide: names with an extension are preferred, and the row numbers are the last choice.
    """
    rows = [row for row in rows if len(row.cells) > 1]
    width = max((len(row.cells) for row in rows), default=0)
    best_score, best_column = (False, False, 0), 0
    for column in range(width):
        cells = [row.cell(column) for row in rows]
        found = {cell: tuple(images) for cell in set(cells) if (images := index.matches(cell))}
        named = len(set(found.values()))
        has_extensions = any(map(_EXTENSION.search, found))
        # Classes repeat and name few images, while a column of file names has most of them or repeats nothing.
        unlike_classes = 2 * named > len(index.names) or (named > 0 and len(set(cells)) == len(cells))
        numbers = [cell for cell in cells if cell.isdecimal()]
        is_row_numbers = column == 0 and (not cells[0] or (width > 2 and _counts_up(numbers)))
        score = has_extensions, unlike_classes and not is_row_numbers, named
        if score > best_score:
            best_score, best_column = score, column
    return best_score[-1], best_column


def _counts_up(cells: list[str]) -> bool:
    """Says whether the cells are 0, 1, 2 and so on, or 1, 2, 3."""
    return any(cells == [str(start + n) for n in range(len(cells))] for start in (0, 1))


def _is_file_like(cell: str) -> bool:
    return cell.isdecimal() or bool(_EXTENSION.search(cell))


def _parse_classes(cells: list[str]) -> list[int | str]:
    """Returns class numbers if all the cells are numbers, and otherwise names."""
    # This drops what a spreadsheet does not show, and makes full-width digits and letters ordinary ones.
    texts = [" ".join(unicodedata.normalize("NFKC", cell).replace("\0", "").split()) for cell in cells]
    distinct = sorted(set(texts))
    numbers = {text: int(found[1]) for text in distinct if (found := _CLASS_NUMBER.fullmatch(text))}
    if len(numbers) == len(distinct) and max(numbers.values()) < MAX_WIDTH:
        return [numbers[text] for text in texts]
    if odd := [text for text in distinct if re.fullmatch(r"[-+]?[0-9][0-9.,eE+ ]*", text) and text not in numbers]:
        raise InputError(f"a class must be a name or a whole number from 0, and {odd[0]} is neither")
    spellings: dict[str, str] = {}
    for name in distinct:
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise InputError(f"the classes '{other}' and '{name}' differ only in case. Spell them alike, or apart")
    return list(texts)
