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

_EXAMPLES = 5


class _Some:
    """A count of images, with the names of the first few."""

    def __init__(self) -> None:
        self.count = 0
        self._names: list[str] = []

    def add(self, name: str) -> None:
        self.count += 1
        self._names += [name] * (self.count <= _EXAMPLES)

    def __str__(self) -> str:
        rest = self.count - len(self._names)
        return ", ".join(self._names) + (f" and {rest:,} more" if rest else "")


class Names:
    """The names of all the images, in one block of memory."""

    def __init__(self) -> None:
        self._text = bytearray()
        self._ends = array.array("q", [0])

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, place: int) -> str:
        return self._text[self._ends[place] : self._ends[place + 1]].decode(errors="surrogatepass")

    def append(self, name: str) -> None:
        self._text += name.encode(errors="surrogatepass")
        self._ends.append(len(self._text))


class Tally:
    def __init__(self) -> None:
        self._verdicts = collections.defaultdict[Verdict, _Some](_Some)
        self._enlarged = _Some()
        self._stretched = _Some()
        self._frames = collections.Counter[str]()
        self._classes: set[int] = set()
        self._label_widths: set[int] = set()
        self.names = Names()
        self.signatures = Signatures()

    def count(self, verdict: Verdict) -> int:
        return self._verdicts[verdict].count

    def add(self, result: Result) -> None:
        name, _, label, is_frame = result.item
        self._verdicts[result.verdict].add(name)
        if result.signature:
            self.signatures.add(len(self.names), result.signature)
            self._frames[name.rpartition("#")[0]] += is_frame
            self._classes.update([label] if isinstance(label, int) else [])
            self._label_widths.add(len(label) if isinstance(label, list) else 0)
            if result.enlarged:
                self._enlarged.add(name)
            if result.stretched:
                self._stretched.add(name)
        self.names.append(name)

    def is_sound(self, skip_bad: bool) -> bool:
        return not self.count(Verdict.ODD_SIZED) and (skip_bad or not self.count(Verdict.UNREADABLE))

    def refuse_faults(self, size: tuple[int, int] | None, commonest: tuple[int, int], skip_bad: bool) -> None:
        faults = []
        if (count := self.count(Verdict.UNREADABLE)) and not skip_bad:
            faults.append(f"Unreadable: {counted(count, 'image')}. Give --skip-bad to leave such images out")
        if count := self.count(Verdict.ODD_SIZED):
            wanted = "{}x{}".format(*size) if size else "of a size that a network can have"
            nearest = commonest if is_trainable(*commonest) else nearest_trainable(*commonest)
            faults.append(
                f"Not {wanted}: {counted(count, 'image')}. "
                f"Give --transform center-crop --resolution {spell_size(*size or nearest)} to crop and resize them all"
            )
        if faults:
            raise InputError("nothing was written, because of the images listed above.\n" + ".\n".join(faults))
        if len(self._label_widths) > 1:
            raise InputError("their labels are not all classes, or not all vectors of one length")
        if not self.count(Verdict.FINE):
            judges = {"center-crop-wide": Verdict.TOO_SMALL, "--min-size": Verdict.UNDER_MIN_SIZE}
            why = [f": {who} found {self.count(kind):,} too small" for who, kind in judges.items() if self.count(kind)]
            raise InputError("no image is left to write" + "".join(why))

    def notes(self, min_size: int) -> Iterator[str]:
        if videos := [name for name, count in self._frames.items() if count]:
            frames = counted(self._frames.total(), "frame")
            yield f"Took {frames} from {counted(len(videos), 'video')}: {first_few(videos)}."
        if count := self.count(Verdict.UNREADABLE):
            yield f"Left out {counted(count, 'unreadable image')}."
        if count := self.count(Verdict.TOO_SMALL):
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
    for place, copy in sorted(copies.items()):
        by_original[copy.original].append(place)
    groups = sorted(by_original.items(), key=lambda group: -len(group[1]))
    examples = [f"{len(places):,} of {names[original]} (such as {names[places[0]]})" for original, places in groups]
    found = (
        f"{counted(len(copies), 'duplicate')}, {exact:,} exact and {len(copies) - exact:,} near: {first_few(examples)}."
    )
    return f"Left out {found}" if removed else f"Found {found} --dedupe would leave them out."
