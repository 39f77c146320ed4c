"""Counts what has become of the sources' images, and puts that into words."""

import array
import collections
from collections.abc import Iterator, Mapping

from dnnlib.errors import InputError
from dnnlib.text import counted, first_few
from training.config.sizes import is_trainable, nearest_trainable, spell_size
from training.conversion.convert import Result, Verdict
from training.conversion.copies import Copy, Signatures
from training.data.labels import empty_class_warnings

_MAX_EXAMPLES = 5


class _CountWithExamples:
    """A count of images, with the names of the first few."""

    def __init__(self) -> None:
        self.count = 0
        self._names: list[str] = []

    def add(self, name: str) -> None:
        self.count += 1
        if self.count <= _MAX_EXAMPLES:
            self._names.append(name)

    def __str__(self) -> str:
        rest = self.count - len(self._names)
        return ", ".join(self._names) + (f" and {rest:,} more" if rest else "")


class Names:
    """The names of all the images, packed into one block, since millions of strings would take far more memory."""

    def __init__(self) -> None:
        self._text = bytearray()
        self._ends = array.array("q", [0])

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> str:
        return self._text[self._ends[index] : self._ends[index + 1]].decode(errors="surrogatepass")

    def append(self, name: str) -> None:
        self._text += name.encode(errors="surrogatepass")
        self._ends.append(len(self._text))


class Tally:
    """What one pass over the images has found."""

    def __init__(self) -> None:
        self._verdicts = collections.defaultdict[Verdict, _CountWithExamples](_CountWithExamples)
        self._enlarged = _CountWithExamples()
        self._stretched = _CountWithExamples()
        self._frames = collections.Counter[str]()
        self._classes: set[int] = set()
        self._label_widths: set[int] = set()
        self.names = Names()
        self.signatures = Signatures()

    def count(self, verdict: Verdict) -> int:
        return self._verdicts[verdict].count

    def add(self, result: Result) -> None:
        name, _, label, is_video_frame = result.item
        self._verdicts[result.verdict].add(name)
        if result.signature:
            self.signatures.add(len(self.names), result.signature)
            if is_video_frame:
                self._frames[name.rpartition("#")[0]] += 1
            if isinstance(label, int):
                self._classes.add(label)
            self._label_widths.add(len(label) if isinstance(label, list) else 0)
            if result.enlarged:
                self._enlarged.add(name)
            if result.stretched:
                self._stretched.add(name)
        self.names.append(name)

    def has_faults(self, skip_bad: bool) -> bool:
        """Says whether some image keeps the dataset from being written."""
        return bool(self.count(Verdict.ODD_SIZED) or (self.count(Verdict.UNREADABLE) and not skip_bad))

    def refuse_faults(self, size: tuple[int, int] | None, likeliest_size: tuple[int, int], skip_bad: bool) -> None:
        """Raises if no dataset can be written, with the flags that would cure each kind of fault."""
        faults = []
        if (count := self.count(Verdict.UNREADABLE)) and not skip_bad:
            faults.append(f"Unreadable: {counted(count, 'image')}. Give --skip-bad to leave such images out")
        if count := self.count(Verdict.ODD_SIZED):
            wanted = "{}x{}".format(*size) if size else "of a size that a network can have"
            nearest = likeliest_size if is_trainable(*likeliest_size) else nearest_trainable(*likeliest_size)
            faults.append(
                f"Not {wanted}: {counted(count, 'image')}. "
                f"Give --transform center-crop --resolution {spell_size(*size or nearest)} to crop and resize them all"
            )
        if faults:
            raise InputError("nothing was written, because of the images listed above.\n" + ".\n".join(faults))
        if len(self._label_widths) > 1:
            raise InputError("their labels are not all classes, or not all vectors of one length")
        if not self.count(Verdict.FINE):
            filters = {"center-crop-wide": Verdict.TOO_SMALL_FOR_WIDE, "--min-size": Verdict.UNDER_MIN_SIZE}
            why = [f": {flag} found {count:,} too small" for flag in filters if (count := self.count(filters[flag]))]
            raise InputError("no image is left to write" + "".join(why))

    def notes(self, min_size: int) -> Iterator[str]:
        if videos := list(self._frames):
            frames = counted(self._frames.total(), "frame")
            yield f"Took {frames} from {counted(len(videos), 'video')}: {first_few(videos)}."
        if count := self.count(Verdict.UNREADABLE):
            yield f"Left out {counted(count, 'unreadable image')}."
        if count := self.count(Verdict.TOO_SMALL_FOR_WIDE):
            yield f"Left out {counted(count, 'image')} too small for center-crop-wide."
        if small := self._verdicts[Verdict.UNDER_MIN_SIZE].count:
            yield f"Left out {counted(small, 'image')} under {min_size} px: {self._verdicts[Verdict.UNDER_MIN_SIZE]}."
        if count := self._enlarged.count:
            yield f"Enlarged {counted(count, 'image')}: {self._enlarged}. --min-size would leave small ones out."
        if count := self._stretched.count:
            yield (
                f"Stretched {counted(count, 'image')}: {self._stretched}. "
                "--transform center-crop or pad would keep the proportions."
            )
        classes = max(self._classes, default=-1) + 1
        yield from empty_class_warnings(sorted(set(range(classes)) - self._classes), classes)


def describe_copies(copies: Mapping[int, Copy], names: Names, removed: bool) -> str:
    if not copies:
        return "No duplicates."
    exact = sum(copy.exact for copy in copies.values())
    by_original = collections.defaultdict(list)
    for index, copy in sorted(copies.items()):
        by_original[copy.original].append(index)
    groups = sorted(by_original.items(), key=lambda group: -len(group[1]))
    examples = [f"{len(indices):,} of {names[original]} (such as {names[indices[0]]})" for original, indices in groups]
    found = (
        f"{counted(len(copies), 'duplicate')}, {exact:,} exact and {len(copies) - exact:,} near: {first_few(examples)}."
    )
    return f"Left out {found}" if removed else f"Found {found} --dedupe would leave them out."
