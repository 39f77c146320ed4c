"""The work of diagnose.py: examines a snapshot's fakes, finds when each trouble began, and gathers the pictures."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import asdict
from PIL import Image

from dnnlib.micro_batches import ShrinkingMicroBatches
from dnnlib.terminal import tracked
from dnnlib.text import counted, first_few
from metrics.extractors import load_extractor
from metrics.weights import Weights
from training.data.dataset import Dataset
from training.data.loader import Indices
from training.diagnosis.cures import cures_for, is_young
from training.diagnosis.examiner import (
    MIN_REALS,
    Copies,
    Described,
    Examination,
    Examiner,
    Flip,
    Pixels,
    flips_of,
    in_parts,
    random_reals,
)
from training.diagnosis.thumbnails import thumbnails
from training.inference.generator import ImageGenerator, as_picture
from training.inference.provenance import Provenance, provenance_of
from training.report.diagnosis import Diagnosis, LeakExample, Match, Neighbour
from training.rundir.codec import Json, encode
from training.rundir.health import Figures, HealthLine, read_health, summarise
from training.rundir.points import snapshots_of
from training.scoring.sampling import READER_THREADS, opaque

# These many of each are on the page.
_MATCHES = 256
_NEIGHBOURS = 4
_LEAKS = 16
_SIDE_BY_SIDE = 64
_PICTURE_SIDE = 256

_FAKES_OF_EARLIER_SNAPSHOTS = 256
_EXTRACTOR_BATCH = 16


def diagnose(
    snapshot: Path, data: Path | None, weights: Weights | None, count: int, device: torch.device, batch: int | None
) -> Diagnosis:
    """Examines `count` fakes. With `weights`, images are compared by that extractor's features too."""
    generator = ImageGenerator(snapshot, device, batch)
    provenance = provenance_of(snapshot, generator, data)
    reals = _Reals(provenance.dataset)
    extract = _extraction(weights, device, batch) if weights else None
    examiner = Examiner(provenance.dataset, reals.read, extract, reads_all=True)
    fakes = _Fakes(generator, provenance.dataset)
    examination = fakes.examine(examiner, count)
    figures = examination.figures

    def figures_of(earlier: Path) -> Figures:
        others = _Fakes(ImageGenerator(earlier, device, batch), provenance.dataset)
        return others.examine(examiner, min(count, _FAKES_OF_EARLIER_SNAPSHOTS)).figures

    history = _history(provenance, figures, figures_of, by_pixels=weights is None)
    return Diagnosis(
        network=str(snapshot),
        data=str(provenance.dataset.archive.path),
        kimg=provenance.kimg,
        features="dinov2" if weights else "pixels",
        fakes=count,
        reals=len(provenance.dataset.names),
        figures=figures,
        cures=cures_for(figures, history, provenance.training),
        matches=list(_matches(examination.copies, fakes, reals)) if examination.copies else [],
        leaks=list(_leak_examples(examination, fakes, reals)) if "leak" in figures.findings else [],
        some_fakes=list(map(_small, fakes.pictures(range(_SIDE_BY_SIDE)))),
        some_reals=list(
            map(reals.picture, random_reals(reals.dataset, range(len(reals.names))[:_SIDE_BY_SIDE]).tolist())
        ),
        history=history if len(history) > 1 else [],
        notes=[*provenance.notes, *_notes(provenance, figures, reals)],
    )


def as_document(diagnosis: Diagnosis, page: Path | None) -> Json:
    """Returns what --json prints."""
    facts = ("network", "data", "kimg", "features", "fakes", "reals")
    return {
        **{name: getattr(diagnosis, name) for name in facts},
        **encode(diagnosis.figures),
        "cures": list(map(encode, diagnosis.cures)),
        "closest": [
            {"seed": match.seed, "real": near.name, "distance": near.distance, "copy": match.is_copy}
            for match in diagnosis.matches
            for near in match.neighbours[:1]
        ],
        "notes": list(diagnosis.notes),
        "page": page and str(page),
    }


def as_text(diagnosis: Diagnosis) -> str:
    compared = f"{counted(diagnosis.fakes, 'fake')} against {counted(diagnosis.reals, 'real')}, by {diagnosis.features}"
    verdicts = [f"{cure.advice}\n  {cure.command}" for cure in diagnosis.cures]
    lines = [f"{compared}: {'  '.join(summarise(diagnosis.figures)) or 'no figures'}", *diagnosis.notes]
    is_complete = None not in (diagnosis.figures.variety, diagnosis.figures.copies, diagnosis.figures.leak)
    all_clear = "No collapse, copies or leak found." if is_complete else "Nothing was found, but not all was checked."
    return "\n".join([*lines, *(verdicts or [all_clear])])


class _Reals:
    """Reads a dataset's images, and keeps track of those that cannot be read."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.names = dataset.names
        self.unreadable: dict[str, str] = {}
        # Many fakes have the same real near them, and the page then stores its picture only once.
        self.picture = functools.cache(self._picture)
        self.thumbnail = functools.cache(lambda index: thumbnails(self._pixels([index])))

    def read(self, indices: Indices) -> Iterator[Pixels]:
        parts = in_parts(indices, self.dataset)
        with ThreadPoolExecutor(READER_THREADS) as pool:
            for part in tracked(parts, len(parts), "Reals"):
                pieces = (piece.tolist() for piece in np.array_split(part, min(READER_THREADS, len(part))))
                yield np.concatenate(list(pool.map(self._pixels, pieces)))
                self.dataset.tolerate(self.unreadable)

    def _pixels(self, indices: list[int]) -> Pixels:
        pixels, unreadable = self.dataset.read_or_replace(indices)
        self.unreadable.update(unreadable)
        return pixels

    def _picture(self, index: int, flip: Flip = ()) -> Image.Image:
        return _small(as_picture(np.flip(self._pixels([index])[0], flip).transpose(1, 2, 0)))


class _Fakes:
    """The images that generate.py draws for seeds from 0 on, without truncation. Each has the label of some real."""

    def __init__(self, generator: ImageGenerator, dataset: Dataset) -> None:
        self._generator = generator
        self._dataset = dataset

    def examine(self, examiner: Examiner, count: int) -> Examination:
        pictures = self.pictures(range(count))
        parts = (itertools.islice(pictures, len(part)) for part in in_parts(np.arange(count), self._dataset))
        described = Described.joined(examiner.describe(_as_pixels(list(part))) for part in parts)
        return examiner.examine(described, random_reals(self._dataset, range(count)), self._generator.p or 0)

    def pictures(self, seeds: Sequence[int]) -> Iterator[Image.Image]:
        def ws_of(part: range) -> np.ndarray:
            chosen = seeds[part.start : part.stop]
            return self._generator.ws(chosen, self._dataset.labels.rows(random_reals(self._dataset, chosen)), psi=1)

        return self._generator.generate_images(len(seeds), ws_of, title="Fakes")

    def class_of(self, seed: int) -> str | None:
        labels = self._dataset.labels
        if labels.values.ndim != 1:
            return None
        number = int(labels.values[random_reals(self._dataset, [seed])[0]])
        return labels.names[number] if number < len(labels.names) else str(number)


def _extraction(weights: Weights, device: torch.device, batch: int | None) -> Callable[[Pixels], torch.Tensor]:
    extractor = load_extractor(weights).to(device)
    micro_batches = ShrinkingMicroBatches(batch or _EXTRACTOR_BATCH)

    def extract(pixels: Pixels) -> torch.Tensor:
        def features(part: range) -> torch.Tensor:
            return extractor(opaque(torch.from_numpy(pixels[part.start : part.stop]).to(device))).cpu()

        return torch.cat([rows for _, rows in micro_batches.over(range(len(pixels)), features)])

    return extract


def _history(
    provenance: Provenance, figures: Figures, figures_of: Callable[[Path], Figures], by_pixels: bool
) -> list[HealthLine]:
    """Returns the health of some of the run's snapshots up to this one, enough to show when each finding began.

    The run's own record serves if it has seen the same. Otherwise its snapshots are searched by bisection.
    """
    folder, kimg = provenance.training.folder, provenance.kimg
    if folder is None or kimg is None:
        return []
    present = HealthLine(**asdict(figures), kimg=kimg)
    recorded = {line.kimg or 0: line for line in read_health(folder)} if provenance.is_own_data and by_pixels else {}
    if set(figures.findings) <= set(recorded[kimg].findings if kimg in recorded else ()):
        return [*(line for at, line in recorded.items() if at < kimg), present]

    # The networks of the first step have learned nothing, so they are not judged.
    first = [entry for entry in provenance.snapshots if entry.step <= 1]
    earlier = {at: path for at, path in snapshots_of(folder).items() if at < kimg and at not in (e.kimg for e in first)}
    lines: dict[float, HealthLine] = {}

    def findings_at(at: float) -> list[str]:
        if at not in lines:
            lines[at] = HealthLine(**asdict(figures_of(earlier[at])), kimg=at)
        return list(lines[at].findings)

    for finding in figures.findings:
        bisect.bisect_left(list(earlier), True, key=lambda at: finding in findings_at(at))
    return [*(lines[at] for at in sorted(lines)), present]


def _matches(copies: Copies, fakes: _Fakes, reals: _Reals) -> Iterator[Match]:
    seeds = np.lexsort([copies.distances[:, 0], ~copies.is_copy])[:_MATCHES].tolist()
    for seed, picture in zip(seeds, fakes.pictures(seeds), strict=True):
        thumbnail = thumbnails(_as_pixels([picture]))
        nearest = zip(copies.reals[seed].tolist(), copies.distances[seed, :_NEIGHBOURS].tolist(), strict=False)
        neighbours = [_neighbour(thumbnail, index, distance, reals) for index, distance in nearest]
        yield Match(seed, fakes.class_of(seed), _small(picture), bool(copies.is_copy[seed]), neighbours)


def _neighbour(fake: torch.Tensor, index: int, distance: float, reals: _Reals) -> Neighbour:
    """Returns the real in whichever flip is closest to the fake's thumbnail."""
    place = index % len(reals.names)
    flip = min(flips_of(reals.dataset), key=lambda axes: float(torch.dist(reals.thumbnail(place).flip(axes), fake)))
    return Neighbour(reals.names[place], reals.picture(place, flip), bool(flip), distance)


def _leak_examples(examination: Examination, fakes: _Fakes, reals: _Reals) -> Iterator[LeakExample]:
    leaks = examination.leaks[:_LEAKS]
    for leak, picture in zip(leaks, fakes.pictures([leak.fake for leak in leaks]), strict=True):
        name = reals.names[leak.real % len(reals.names)]
        yield LeakExample(leak.fake, _small(picture), str(leak.change), name, reals.picture(leak.real))


def _notes(provenance: Provenance, figures: Figures, reals: _Reals) -> Iterator[str]:
    if None in (figures.variety, figures.copies, figures.leak):
        yield f"Some figures are missing, since they need at least {MIN_REALS} reals that differ from each other."
    if reals.unreadable:
        names = first_few(sorted(reals.unreadable))
        yield f"{counted(len(reals.unreadable), 'image')} could not be read, and others stood in for them: {names}."
    run, kimg = provenance.settings, provenance.kimg
    if figures.findings and run and kimg and is_young(run.recipe, kimg, run.options.transfer is not None):
        yield "The run has hardly begun. Such findings are common this early, and often pass with more training."


def _as_pixels(pictures: list[Image.Image]) -> Pixels:
    return np.stack([np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1) for picture in pictures])


def _small(picture: Image.Image) -> Image.Image:
    picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE), Image.Resampling.LANCZOS)
    return picture
