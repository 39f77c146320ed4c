"""Turns the bytes of a user's text file into text.

charset-normalizer does that. Left to choose among all encodings, it misreads about half of the short tables that are
in a code page, and even some that are valid UTF-8. So it is offered only the encodings that suit the file's words.
"""

import logging
import math
import re

from charset_normalizer import CharsetMatch, from_bytes

from dnnlib.errors import InputError
from dnnlib.text import first_few

_SAMPLE_BYTES = 1 << 16

_WIDE_UNICODE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
# UTF-16 and UTF-32 show themselves by a byte-order mark, or by ASCII characters that are padded with zeros.
_WIDE_SIGNS = re.compile(rb"\A\xff\xfe|\A\xfe\xff|(?:[\t-~]\0{1,3}){4}")

# KOI8-R's small letters have the bytes of cp1251's capitals, in another order. A word that is read as the wrong one
# tends to have four consonants in a row, which few real words do.
_CONSONANTS = "бвгджзйклмнпрстфхцчшщ"
_PRONOUNCEABLE = rb"(?![\x80-\xff]*[%b]{4})"
# The bytes of a word that is not ASCII, in each code page that is recognised.
_WORDS = {
    # Latin letters, some with accents and some without.
    "cp1252": rb"[\xc0-\xff]*[A-Za-z]+[\xc0-\xff][A-Za-z\xc0-\xff]*|[\xc0-\xff]+[A-Za-z]+",
    # Two or more Cyrillic letters, with any capitals before the small ones.
    "cp1251": _PRONOUNCEABLE % _CONSONANTS.upper().encode("cp1251")
    + rb"(?=[\x80-\xff]{2})[\xa8\xaa\xaf\xb2\xc0-\xdf]*[\xb3\xb8\xba\xbf\xe0-\xff]*",
    # Two or more small Cyrillic letters, perhaps after a capital.
    "koi8_r": _PRONOUNCEABLE % _CONSONANTS.encode("koi8_r") + rb"[\xb3\xe0-\xff]?[\xa3\xc0-\xdf]{2,}",
    # Kana and the common kanji, which take two bytes each, perhaps after a Latin capital.
    "cp932": rb"[A-Z]?(?:[\x81-\x98][\x40-\xfc])+",
}
_WHOLE_WORD = rb"(?<![A-Za-z\x80-\xff])(?:%b)(?![A-Za-z\x80-\xff])"

_log = logging.getLogger(__name__)


def decoded(data: bytes, name: str, expected: str = "") -> str:
    """Returns the text of the file `name`. A code page can only be guessed, so a warning shows the words that it gave.

    `expected` is a word that the file should contain. If it is not ASCII, it helps to tell the code page.
    """
    match = best_match(data, expected)
    if match is None:
        raise InputError("its encoding cannot be told. Save it as UTF-8")
    text = str(match)
    if not match.encoding.startswith("utf"):
        words = [word[:30] for word in dict.fromkeys(re.split(r'[\t\n\r ,;|"]', text)) if not word.isascii()]
        _log.warning(
            f"{name} is not in UTF-8, so its encoding was guessed. As {match.encoding} it has {first_few(words)}. "
            "If those letters are wrong, save it as UTF-8."
        )
    return text


def best_match(data: bytes, expected: str = "") -> CharsetMatch | None:
    # The threshold is lifted because the library takes a table's many digits and delimiters for a wrong encoding.
    return from_bytes(data, cp_isolation=_suitable_encodings(data, expected), threshold=math.inf).best()


def _suitable_encodings(data: bytes, expected: str) -> list[str]:
    if _WIDE_SIGNS.search(data, 0, _SAMPLE_BYTES):
        return _WIDE_UNICODE
    try:
        data.decode()
        return ["utf_8"]
    except UnicodeDecodeError as error:
        sample = data[max(error.start - _SAMPLE_BYTES, 0) : error.start + _SAMPLE_BYTES]
    pages = [page for page in _WORDS if expected.encode(page, "replace") in data] or list(_WORDS)
    counts = {page: len(set(re.findall(_WHOLE_WORD % _WORDS[page], sample))) for page in pages}
    most = max(counts.values())
    # A file without any such word has only signs or lone letters, such as 90° or à, and then cp1252 is likeliest.
    best = [page for page in pages if counts[page] == most] if most else pages[:1]
    # cp1252 leaves five bytes undefined. Latin-1 has them, so that they do no harm in a part that nobody reads.
    return [*best, "latin_1"] if best == ["cp1252"] else best
