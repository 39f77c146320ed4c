import pickle

import pytest

import dnnlib
from dnnlib.files import atomic_write
from dnnlib.text import duration, printable


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "state"
    path.write_bytes(b"old")
    with pytest.raises(OSError, match="full"), atomic_write(path) as file:
        file.write(b"half")
        raise OSError("full")
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_easydict_has_attributes_and_pickles_under_upstreams_name():
    options = dnnlib.EasyDict(a=1)
    options.b = 2
    del options.a
    assert not hasattr(options, "a") and b"dnnlib.util" in pickle.dumps(options)
    assert pickle.loads(pickle.dumps(options)).b == 2


def test_control_characters_are_spelled_out():
    assert printable("é\x1b[2J\n\udcff") == "é\\x1b[2J\\n\\udcff"


@pytest.mark.parametrize(
    ("seconds", "text"), [(4.4, "4s"), (59.6, "1m 00s"), (3723, "1h 02m 03s"), (183600, "2d 03h 00m")]
)
def test_durations(seconds, text):
    assert duration(seconds) == text
