"""Makes a dataset as its settings ask, or says all that stands in the way.

The sources are read up to three times: their headers, to choose the dataset's size and channels; with --dedupe all
their pixels, to find the copies; and once more to convert and write them.
"""

import itertools
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from PIL import Image

from dnnlib.errors import InputError, ReportedError
from dnnlib.terminal import AS_IT_IS, tracked
from dnnlib.text import counted, first_few, printable
from training.config.sizes import ImageShape, is_trainable
from training.conversion.contact_sheet import ContactSheet
from training.conversion.convert import Conversion, Findings, Result, Verdict, survey_headers
from training.conversion.copies import Copy
from training.conversion.items import Item, Source
from training.conversion.output import check_vacant, new_dataset
from training.conversion.settings import DatasetSettings
from training.conversion.shaping import Shape
from training.conversion.sources import open_sources
from training.conversion.tally import Tally, describe_copies
from training.data.archive import naming
from training.data.images import SHEET_ENDING, WHITE
from training.data.levels import Range

# The default number of threads stops here, because with more the disk sets the pace.
_MAX_DEFAULT_WORKERS = 16

_log = logging.getLogger(__name__)


def make_dataset(settings: DatasetSettings) -> list[str]:
    """Makes the dataset, and returns the lines that tell the user what was done."""
    dest = settings.dest
    if dest:
        check_vacant(dest)
    source = open_sources(settings)
    job = _Job(settings, source)
    copies, copies_note = job.find_copies() if settings.dedupe else ({}, "")
    kept = (item for index, item in enumerate(source.items()) if index not in copies)

    if dest is None or settings.dry_run:
        tally = job.convert(kept, write=None)
        last_lines = [f"Would write{f' {dest}' if dest else ''}: {job.describe(tally)}."]
    else:
        sheet = ContactSheet()
        with new_dataset(dest, {"class_names": source.class_names, "range": job.recorded_range}) as output:

            def write(result: Result) -> None:
                assert result.image
                output.add(result.png, result.item.label, result.item.name)
                sheet.add(result.image, result.item.name)

            tally = job.convert(kept, write)
        last_lines = [_save_sheet(sheet, dest), f"Wrote {dest}: {job.describe(tally)}."]

    notes = [*source.notes, *job.notes(tally), copies_note or job.report_copies(tally)]
    if classes := source.class_names:
        notes.append(f"Classes: {first_few([f'{number} {name}' for number, name in enumerate(classes)], 20)}.")
    return [*notes, *last_lines]


class _Job:
    """Chooses the conversion that suits the sources and the settings, and makes the passes over the images."""

    def __init__(self, settings: DatasetSettings, source: Source) -> None:
        self._settings = settings
        self._source = source
        self._workers = settings.workers or min(len(os.sched_getaffinity(0)), _MAX_DEFAULT_WORKERS)
        self._subject = f"--source {first_few(list(map(str, settings.sources)))}"
        background = settings.background or WHITE
        assert source.headers is not None
        with closing(tracked(source.headers(), source.count, "Looking")) as items:
            self._findings = findings = survey_headers(items, background, settings.min_size)
        with naming(self._subject):
            levels = _levels(settings.range, findings)
        self.recorded_range = levels or next(iter(findings.levels.usual), None)

        sizes = [size for size, _ in findings.sizes.most_common()]
        # With --dedupe the smaller sizes may all belong to copies, however common they are.
        if settings.dedupe:
            sizes.sort(key=math.prod, reverse=True)
        self._likeliest_size = next(iter(sizes), (256, 256))
        shape = _shape(settings)
        size = shape.size if shape else next((size for size in sizes if is_trainable(*size)), None)
        pads_in_colour = shape and len(set(shape.padding)) > 1
        channels = 4 if settings.alpha else 1 if findings.grey and not pads_in_colour else 3
        self._conversion = Conversion(size, channels, shape, background, levels, settings.min_size)

    def find_copies(self) -> tuple[dict[int, Copy], str]:
        """Returns the copies that --dedupe leaves out, by their indices, and a line about them.

        This takes a pass of its own, since the best of several copies is known only once all have been seen. It reports
        no faulty image, because that image may be one of the copies.
        """
        tally = Tally()
        with self._results(self._source.items(), "Comparing", encode=False) as results:
            for result in results:
                tally.add(result)
        copies = tally.signatures.copies(self._close_ups)
        return copies, describe_copies(copies, tally.names, removed=True)

    def _close_ups(self, indices: set[int]) -> Iterator[tuple[int, Image.Image]]:
        wanted = ((index, item) for index, item in enumerate(self._source.items()) if index in indices)
        with closing(tracked(itertools.islice(wanted, len(indices)), len(indices), "Confirming")) as shown:
            yield from self._conversion.close_ups(shown, self._workers)

    def report_copies(self, tally: Tally) -> str:
        """Says what --dedupe would leave out. A failure to find that out does not undo the conversion."""
        try:
            return describe_copies(tally.signatures.copies(self._close_ups), tally.names, removed=False)
        except ReportedError as error:
            return f"Warning: {error}"

    def convert(self, items: Iterable[Item], write: Callable[[Result], None] | None) -> Tally:
        """Converts the items, and raises only at the end if any is faulty, so that one run names all the faults."""
        skip_bad = self._settings.skip_bad
        tally = Tally()
        with self._results(items, "Converting", encode=write is not None) as results:
            for result in results:
                tally.add(result)
                if result.problem:
                    _log.warning(printable(result.problem), extra=AS_IT_IS)
                if write and result.verdict is Verdict.FINE and not tally.has_faults(skip_bad):
                    write(result)
        # A dry run reports the copies even when it is about to fail, since --dedupe may remove the faulty images.
        if self._settings.dry_run and not self._settings.dedupe and tally.has_faults(skip_bad):
            _log.warning(printable(self.report_copies(tally)), extra=AS_IT_IS)
        with naming(self._subject):
            tally.refuse_faults(self._conversion.size, self._likeliest_size, skip_bad)
        return tally

    @contextmanager
    def _results(self, items: Iterable[Item], title: str, encode: bool) -> Iterator[Iterator[Result]]:
        with (
            closing(tracked(items, self._source.count, title)) as shown,
            closing(self._conversion.run(shown, self._workers, encode)) as results,
        ):
            yield results

    def notes(self, tally: Tally) -> list[str]:
        conversion = self._conversion
        notes = list(tally.notes(conversion.min_size))
        if self.recorded_range and (found := self._findings.levels.found):
            notes.append(f"Images of more than 8 bits have values of {found}, and {self.recorded_range} became 0:255.")
        padded = conversion.shape and conversion.shape.transform in ("pad", "center-crop-wide")
        if conversion.channels == 4 and not (self._findings.transparent or padded):
            notes.append("Warning: no image has transparency, so --alpha only makes training slower.")
        return notes

    def describe(self, tally: Tally) -> str:
        width, height = self._conversion.size or (0, 0)
        kind = ImageShape(self._conversion.channels, height, width).kind
        if self._settings.alpha:
            kind += " (train with --alpha)"
        labels = "with labels (train with --cond 1)" if self._source.labelled else "without labels"
        return f"{counted(tally.count(Verdict.FINE), 'image')}, {width}x{height}, {kind}, {labels}"


def _levels(asked: tuple[float, float] | str | None, findings: Findings) -> Range | None:
    """Returns the values that become black and white, or None if each format's usual range will do."""
    survey = findings.levels
    if asked is None:
        survey.check("Give")
        return None
    if survey.found is None:
        raise InputError("--range has no effect, since no image has more than 8 bits")
    return survey.measured() if isinstance(asked, str) else Range(*asked)


def _shape(settings: DatasetSettings) -> Shape | None:
    if settings.size is None:
        return None
    padding = (settings.background or WHITE) if settings.transform == "pad" else (0, 0, 0)
    return Shape(settings.transform, *settings.size, Image.Resampling[settings.resize_filter.upper()], padding)


def _save_sheet(sheet: ContactSheet, dest: Path) -> str:
    """Saves the sheet beside the dataset, since any image within it would be trained on."""
    place = Path(os.path.abspath(dest))
    path = place.with_name(f"{place.stem if place.suffix.lower() == '.zip' else place.name}{SHEET_ENDING}")
    try:
        sheet.save(path)
    except OSError as error:
        return f"Warning: cannot write the contact sheet, {path}: {error.strerror}."
    return f"Some of the images are on {path}."
