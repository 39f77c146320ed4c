"""Makes a dataset as the flags of dataset_tool.py ask, or says all that stands in the way."""

import itertools
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from PIL import Image

from dnnlib.errors import InputError, ReportedError
from dnnlib.terminal import AS_IT_IS, tracked
from dnnlib.text import counted, first_few, printable
from training.config.sizes import ImageShape, is_trainable, why_untrainable
from training.conversion.contact_sheet import ContactSheet
from training.conversion.convert import Conversion, Findings, Result, Verdict, look_at
from training.conversion.items import Item, Source
from training.conversion.output import check_vacant, new_dataset
from training.conversion.shaping import Shape
from training.conversion.sources import open_sources
from training.conversion.tally import Tally, describe_copies
from training.data.archive import naming
from training.data.images import SHEET_ENDING, WHITE
from training.data.levels import Range

_MOST_WORKERS = 16  # by default; beyond that the disk sets the pace

_log = logging.getLogger(__name__)


def make_dataset(flags: dict[str, Any]) -> list[str]:
    """Makes the dataset, and returns the lines that tell what was done."""
    dest = flags["dest"]
    shape = _shape(flags)
    if dest:
        check_vacant(dest)
    source = open_sources(
        flags["source"],
        flags["max_images"],
        flags["labels_from_folders"],
        flags["labels"],
        flags["label_column"],
        flags["fps"],
    )
    assert source.headers is not None
    with closing(tracked(source.headers(), source.count, "Looking")) as items:
        findings = look_at(items, flags["background"] or WHITE, flags["min_size"])
    job = _Job(flags, source, findings, shape)

    copies = None
    if flags["dedupe"]:  # The best of several copies is known only once all have been seen.
        first = job.compare(source.items())
        copies = first.signatures.copies(job.close_ups)
        duplicates = describe_copies(copies, first.names, removed=True)
        del first
    kept = (item for place, item in enumerate(source.items()) if place not in (copies or ()))
    sheet = ContactSheet()
    with ExitStack() as stack:
        facts = {"class_names": source.class_names, "range": job.recorded_range}
        output = None if flags["dry_run"] else stack.enter_context(new_dataset(dest, facts))

        def write(result: Result) -> None:
            assert output and result.image
            output.add(result.png, result.item.label, result.item.name)
            sheet.add(result.image, result.item.name)

        tally = job.convert(kept, write if output else None)
    if copies is None:
        duplicates = job.report_copies(tally)

    notes = [*source.notes, *job.notes(tally), duplicates]
    if classes := source.class_names:
        notes.append(f"Classes: {first_few([f'{number} {name}' for number, name in enumerate(classes)], 20)}.")
    if not output:
        return [*notes, f"Would write{f' {dest}' if dest else ''}: {job.describe(tally)}."]
    return [*notes, _save_sheet(sheet, dest), f"Wrote {dest}: {job.describe(tally)}."]


class _Job:
    """The conversion that suits the sources and the flags, and the passes over the images."""

    def __init__(self, flags: dict[str, Any], source: Source, findings: Findings, shape: Shape | None) -> None:
        self._flags = flags
        self._source = source
        self._findings = findings
        self._workers = flags["workers"] or min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
        self._subject = f"--source {first_few(list(map(str, flags['source'])))}"
        with naming(self._subject):
            levels = _levels(flags["range"], findings)
        self.recorded_range = levels or next(iter(findings.levels.usual), None)
        sizes = [size for size, _ in findings.sizes.most_common()]
        if flags["dedupe"]:  # The smaller sizes may all be copies'.
            sizes.sort(key=math.prod, reverse=True)
        self._commonest = next(iter(sizes), (256, 256))
        size = shape.size if shape else next((size for size in sizes if is_trainable(*size)), None)
        tinted = shape and len(set(shape.padding)) > 1
        channels = 4 if flags["alpha"] else 1 if findings.grey and not tinted else 3
        self._conversion = Conversion(size, channels, shape, flags["background"] or WHITE, levels, flags["min_size"])

    def compare(self, items: Iterable[Item]) -> Tally:
        """Reads the items only to find the copies. Any fault waits, since the image may be one of those."""
        tally = Tally()
        with self._results(items, "Comparing", encode=False) as results:
            for result in results:
                tally.add(result)
        return tally

    def close_ups(self, places: set[int]) -> Iterator[tuple[int, Image.Image]]:
        wanted = (placed for placed in enumerate(self._source.items()) if placed[0] in places)
        with closing(tracked(itertools.islice(wanted, len(places)), len(places), "Confirming")) as shown:
            yield from self._conversion.close_ups(shown, self._workers)

    def report_copies(self, tally: Tally) -> str:
        """Says what --dedupe would leave out. A failure to find that out does not undo the conversion."""
        try:
            return describe_copies(tally.signatures.copies(self.close_ups), tally.names, removed=False)
        except ReportedError as error:
            return f"Warning: {error}"

    def convert(self, items: Iterable[Item], write: Callable[[Result], None] | None) -> Tally:
        """Converts the items, and raises at the end if any stands in the way. So one run names all the faults."""
        skip_bad = self._flags["skip_bad"]
        tally = Tally()
        with self._results(items, "Converting", encode=write is not None) as results:
            for result in results:
                tally.add(result)
                if result.problem:
                    _log.warning(printable(result.problem), extra=AS_IT_IS)
                if write and result.verdict is Verdict.FINE and tally.is_sound(skip_bad):
                    write(result)
        if self._flags["dry_run"] and not self._flags["dedupe"] and not tally.is_sound(skip_bad):
            _log.warning(printable(self.report_copies(tally)), extra=AS_IT_IS)
        with naming(self._subject):
            tally.refuse_faults(self._conversion.size, self._commonest, skip_bad)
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
        kind = (
            ImageShape(self._conversion.channels, height, width).kind + " (train with --alpha)" * self._flags["alpha"]
        )
        labels = "with labels (train with --cond 1)" if self._source.labelled else "without labels"
        return f"{counted(tally.count(Verdict.FINE), 'image')}, {width}x{height}, {kind}, {labels}"


def _levels(asked: tuple[float, float] | str | None, findings: Findings) -> Range | None:
    """Returns the dataset's range, or None where each format's own is right."""
    survey = findings.levels
    if asked is None:
        survey.check("Give")
        return None
    if survey.found is None:
        raise InputError("--range has no effect, since no image has more than 8 bits")
    return survey.measured() if isinstance(asked, str) else Range(*asked)


def _shape(flags: dict[str, Any]) -> Shape | None:
    transform = flags["transform"]
    width, height = flags["width"], flags["height"]
    if flags["resolution"] and (width or height):
        raise InputError("Give either --resolution, or --width and --height.")
    width, height = flags["resolution"] or (width or height, height or width)
    if width is None:
        if transform:
            raise InputError(f"--transform {transform} needs a size, such as --resolution 256x256.")
        return None
    if transform == "center-crop-wide" and height > width:
        raise InputError(f"The size {width}x{height} is not wide. center-crop keeps any shape, without bars.")
    padding = (flags["background"] or WHITE) if transform == "pad" else (0, 0, 0)
    shape = Shape(transform, width, height, Image.Resampling[flags["resize_filter"].upper()], padding)
    if not is_trainable(*shape.size):
        raise InputError(f"The size {width}x{height} cannot be trained on: {why_untrainable(*shape.size)}.")
    return shape


def _save_sheet(sheet: ContactSheet, dest: Path) -> str:
    """Saves it beside the dataset, since any image within would be trained on."""
    place = Path(os.path.abspath(dest))
    path = place.with_name(f"{place.stem if place.suffix.lower() == '.zip' else place.name}{SHEET_ENDING}")
    try:
        sheet.save(path)
    except OSError as error:
        return f"Warning: cannot write the contact sheet, {path}: {error.strerror}."
    return f"Some of the images are on {path}."
