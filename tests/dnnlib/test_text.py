import pytest

from dnnlib.text import duration, printable


def test_control_characters_are_spelled_out():
    assert printable("é\x1b[2J\n\udcff") == "é\\x1b[2J\\n\\udcff"


@pytest.mark.parametrize(
    ("seconds", "text"), [(4.4, "4s"), (59.6, "1m 00s"), (3723, "1h 02m 03s"), (183600, "2d 03h 00m")]
)
def test_durations(seconds, text):
    assert duration(seconds) == text
