"""Converts between the JSON in a run folder and typed records, without losing any of it.

`json` parses and writes the text, and msgspec only checks and converts the values. msgspec's own JSON codec would
write NaN and infinities as null, and it refuses the surrogate escapes that stand for a path that is not UTF-8.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

Json = dict[str, Any]

# The bounds keep out NaN, infinities, and numbers so large that arithmetic on them would overflow.
Finite = Annotated[float, msgspec.Meta(gt=-1e100, lt=1e100)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]

# msgspec raises the second of these for a key that has a surrogate escape.
MISMATCH = (msgspec.ValidationError, UnicodeEncodeError)

_EXTRA_KEY = "__extra__"


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """A JSON object with typed fields.

    `extra` holds the keys that have no field, such as those of a later release, so that they are written back.
    """

    extra: Json = msgspec.field(default_factory=dict, name=_EXTRA_KEY)


_R = TypeVar("_R", bound=Record)


def decode(document: object, kind: type[_R]) -> _R:
    """Returns the record, or raises one of `MISMATCH` if a key is missing or has a value of the wrong type."""
    record = msgspec.convert(document, kind)
    _keep_extra_keys(record, document)
    return record


def salvage(document: Json, kind: type[_R]) -> _R:
    """Decodes a record whose fields all have defaults. A value of the wrong type counts as an extra key."""
    with suppress(*MISMATCH):
        return decode(document, kind)
    usable = {}
    for key, value in document.items():
        with suppress(*MISMATCH):
            decode({key: value}, kind)
            usable[key] = value
    record = decode(usable, kind)
    record.extra.update({key: value for key, value in document.items() if key not in usable})
    return record


def encode(record: Record) -> Json:
    return _with_extra_keys(msgspec.to_builtins(record))


def read_lines(path: Path, last_bytes: int | None = None) -> list[Json]:
    """Returns the objects of a .jsonl file, or only those within its last bytes. A missing file has none."""
    try:
        with path.open("rb") as file:
            if last_bytes:
                file.seek(max(0, path.stat().st_size - last_bytes))
            return list(filter(None, map(parse_object, file.read().splitlines())))
    except OSError:
        return []


def parse_object(data: bytes) -> Json:
    """Returns a JSON object, or an empty one if `data` is anything else, as it may be after a power cut."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}


def read_object(path: Path) -> Json:
    """Returns the JSON object in a file, or an empty one if the file is missing or damaged."""
    try:
        return parse_object(path.read_bytes())
    except OSError:
        return {}


def _keep_extra_keys(value: object, stored: Any) -> None:
    """Fills in `extra` in every record within `value`, from the JSON that it was converted from."""
    if isinstance(value, Record):
        names = dict(zip(value.__struct_encode_fields__, value.__struct_fields__, strict=True))
        for key, item in stored.items():
            if key not in names:
                value.extra[key] = item
            elif isinstance(item, dict | list):
                _keep_extra_keys(getattr(value, names[key]), item)
    elif isinstance(value, list):
        for item, stored_item in zip(value, stored, strict=True):
            _keep_extra_keys(item, stored_item)


def _with_extra_keys(value: Any) -> Any:
    """Puts the contents of every record's `extra` back among its other keys."""
    if isinstance(value, list):
        return [_with_extra_keys(item) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {key: _with_extra_keys(item) for key, item in value.items() if key != _EXTRA_KEY}
    return fields | {key: item for key, item in value.get(_EXTRA_KEY, {}).items() if key not in fields}
