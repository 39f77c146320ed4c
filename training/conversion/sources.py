"""Opens the sources of a dataset as one stream of labelled images."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from PIL import Image

from dnnlib.errors import InputError
from dnnlib.text import counted, first_few
from training.conversion.items import Item, Source
from training.conversion.label_table import read_label_file
from training.conversion.published import reader_for
from training.conversion.settings import DatasetSettings
from training.conversion.videos import count_frames, frames, is_video_name
from training.data.archive import Archive, naming, reading
from training.data.images import SHEET_ENDING, is_heif_name, is_image_name, opened
from training.data.labels import Label, find_listing, folder_classes, loose_files, numbered, read_listing

# A video that --source names by itself gives this many frames a second, unless --fps is given.
_DEFAULT_FPS = 1


@dataclass
class _Files:
    """The images and videos of one folder, zip or file."""

    path: Path
    archive: Archive
    names: list[str]
    listing: str | None = None
    ignored: list[str] = field(default_factory=list)
    labels: Sequence[Label] | None = None
    class_names: Sequence[str] = ()
    # The title is the end of the path, long enough to tell this source from the others.
    title: str = ""


def open_sources(settings: DatasetSettings) -> Source:
    """Returns all the sources as one. If there are several, each item's name begins with its source's."""
    paths, limit, fps = settings.sources, settings.max_images, settings.fps
    if len({os.path.realpath(path) for path in paths}) < len(paths):
        raise InputError(f"--source names one source twice: {first_few(list(map(str, paths)))}.")
    relabels = settings.labels_from_folders or bool(settings.labels)
    parts = [_open(path, with_videos=bool(fps), relabels=relabels) for path in paths]
    titles = dict(zip(paths, _titles(paths), strict=True))
    files = [part for part in parts if isinstance(part, _Files)]
    for part in files:
        part.title = titles[part.path]
    has_videos = any(is_video_name(name) for part in files for name in part.names)
    if fps and not has_videos:
        raise InputError("--fps has no effect, since --source has no video. Drop it.")
    notes = []
    if has_videos and not fps:
        notes.append(f"Took {_DEFAULT_FPS} frame a second. --fps sets another rate.")
    if settings.labels_from_folders:
        _label_by_folders(files)
    elif settings.labels:
        notes += _label_by_table(files, settings.labels, settings.label_column, limit)
    else:
        for part in files:
            _label_by_listing(part, limit)
    sources = [_source(part, fps or _DEFAULT_FPS) if isinstance(part, _Files) else part for part in parts]
    _check_labels_agree(paths, sources)

    def chained(for_headers: bool) -> Iterator[Item]:
        for path, source in zip(paths, sources, strict=True):
            with naming(f"--source {path}"):
                for item in (source.headers if for_headers and source.headers else source.items)():
                    yield item._replace(name=_full_name(titles[path], item.name)) if len(paths) > 1 else item

    count = sum(source.count for source in sources)
    return Source(
        count=min(count, limit or count),
        items=lambda: itertools.islice(chained(False), limit),
        headers=lambda: itertools.islice(chained(True), limit),
        labelled=sources[0].labelled,
        class_names=sources[0].class_names,
        notes=[*notes, *(note for source in sources for note in source.notes)],
    )


def _open(path: Path, with_videos: bool, relabels: bool) -> _Files | Source:
    with naming(f"--source {path}"):
        if not os.path.exists(path):
            raise InputError("there is no such file or folder")
        if reader := reader_for(path):
            if relabels:
                raise InputError("--labels-from-folders and --labels need a folder or a zip of images")
            return reader(path)
        if os.path.isfile(path) and (_is_picture(path.name) or is_video_name(path.name)):
            return _Files(path, Archive(path.parent), [path.name])
        archive = Archive(path)
        files = [name for name in archive.names() if not name.endswith(SHEET_ENDING)]
        names = [name for name in files if _is_picture(name) or (with_videos and is_video_name(name))]
        if not names:
            hint = ", but videos, which need --fps" if any(map(is_video_name, files)) else ""
            raise InputError(f"it holds no images{hint}")
        archive.check_packing(names)
        listing = find_listing(files, names)
        return _Files(path, archive, names, listing, sorted(set(files) - {*names, listing}))


def _is_picture(name: str) -> bool:
    return is_image_name(name) or is_heif_name(name)


def _titles(paths: Sequence[Path]) -> list[str]:
    """Names the sources by as many of their paths' last parts as it takes to tell them apart."""
    wholes = [Path(os.path.abspath(path)).parts[1:] for path in paths]
    depth = 1
    while len({whole[-depth:] for whole in wholes}) < len(wholes):
        depth += 1
    return ["/".join(whole[-depth:]) for whole in wholes]


def _full_name(title: str, name: str) -> str:
    """Puts the source's title before an item's name, without repeating the name of a source that is one file."""
    folder, _, last = title.rpartition("/")
    return f"{folder if name.partition('#')[0] == last else title}/{name}".lstrip("/")


def _label_by_listing(part: _Files, limit: int | None) -> None:
    if part.listing:
        part.names = part.names[:limit]
        with naming(f"--source {part.path}"):
            part.labels, part.class_names = read_listing(part.archive, part.listing, part.names)


def _label_by_folders(parts: list[_Files]) -> None:
    """Makes a class of each folder's name, across all sources. If none has folders, each source is a class."""
    found = [folder_classes(part.names) for part in parts]
    if len(parts) > 1 and not any(found):
        found = [[os.path.splitext(part.title)[0]] * len(part.names) for part in parts]
    for part, classes in zip(parts, found, strict=True):
        if classes is None:
            raise InputError(
                f"--source {part.path}: --labels-from-folders needs two or more folders side by side, one for each "
                f"class. Outside such folders: {first_few(loose_files(part.names), 20)}."
            )
    with naming("--labels-from-folders"):
        _assign_labels(parts, *numbered([name for classes in found for name in classes or ()]))


def _label_by_table(parts: list[_Files], table: Path, column: str | None, limit: int | None) -> list[str]:
    # Only the images that are read need a label.
    for part in parts:
        part.names = part.names[:limit]
        limit = limit and max(limit - len(part.names), 0)
        part.ignored = [name for name in part.ignored if (part.archive.path / name).resolve() != table.resolve()]
    folders = [os.path.dirname(part.title) if part.archive.path != part.path else part.title for part in parts]
    files = [(folder, name) for folder, part in zip(folders, parts, strict=True) for name in part.names]
    classes, notes = read_label_file(table, files, column)
    numbers: list[Label] = [one for one in classes if isinstance(one, int)]
    with naming(f"--labels {table}"):
        _assign_labels(parts, *((numbers, []) if numbers else numbered(list(map(str, classes)))))
    return notes


def _assign_labels(parts: list[_Files], labels: list[Label], class_names: list[str]) -> None:
    rest = iter(labels)
    for part in parts:
        part.labels = list(itertools.islice(rest, len(part.names)))
        part.class_names = class_names


def _check_labels_agree(paths: Sequence[Path], sources: list[Source]) -> None:
    for path, source in zip(paths[1:], sources[1:], strict=True):
        if (source.labelled, list(source.class_names)) != (sources[0].labelled, list(sources[0].class_names)):
            how = (
                "name their classes differently"
                if source.labelled == sources[0].labelled
                else "do not both have labels"
            )
            raise InputError(f"--source {paths[0]} and {path} {how}. Give --labels-from-folders, or --labels.")


def _source(part: _Files, fps: float) -> Source:
    def items(frames_of_each: int | None = None) -> Iterator[Item]:
        for index, name in enumerate(part.names):
            label = part.labels[index] if part.labels else None
            if is_video_name(name):
                yield from itertools.islice(_frames(part.archive, name, fps, label), frames_of_each)
            else:
                yield Item(name, functools.partial(opened, name, part.archive.open), label)

    notes = []
    if others := [name for name in part.ignored if not is_video_name(name)]:
        notes.append(f"Ignored {counted(len(others), 'file')} of no known image type: {first_few(others)}.")
    if videos := list(filter(is_video_name, part.ignored)):
        notes.append(f"Ignored {counted(len(videos), 'video')}: {first_few(videos)}. --fps 1 would take frames.")
    count = sum(count_frames(name, part.archive.open, fps) if is_video_name(name) else 1 for name in part.names)
    return Source(count, items, lambda: items(1), part.labels is not None, part.class_names, notes)


def _frames(archive: Archive, name: str, fps: float, label: Label | None) -> Iterator[Item]:
    """Yields a video's frames. If it breaks off, the last item is one that cannot be opened, and says why."""
    try:
        for seconds, draw in frames(name, archive.open, fps):
            title = f"{name}#t={seconds:.3f}"
            yield Item(title, functools.partial(_drawn, title, draw), label, is_video_frame=True)
    except InputError as error:
        yield Item(name, functools.partial(_refuse, str(error)))


def _drawn(name: str, draw: Callable[[], Image.Image]) -> AbstractContextManager[Image.Image]:
    with reading(name):
        return nullcontext(draw())


def _refuse(problem: str) -> NoReturn:
    raise InputError(problem)
