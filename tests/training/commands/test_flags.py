"""The flags of the commands for trained networks, as far as they are judged before any work."""

import pytest

from tests.support import ROOT
from tests.support.commands import assert_refused, python
from tests.support.drawn import RGB


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("generate --seeds 1 --outdir out", "Missing option '--network'"),
        ("projector --network a.pkl --outdir out", "Missing option '--target'"),
        ("blend --network a.pkl --dest b.pkl", "It has been given 1."),
        ("style_mixing --network a.pkl --outdir out --rows 1 --cols x", "Invalid value for '--cols'"),
        ("gen_video --network a.pkl --output a.mp4 --seeds 1-3 --grid 2x1", "--grid has 2 cells"),
        ("directions --network a.pkl --outdir out --class 1 --class 2", "--class takes one value"),
    ],
)
def test_a_missing_or_bad_flag_is_named(run, command, words):
    assert_refused(run(*command.split()), words)


@pytest.mark.parametrize(
    "command",
    [
        "generate.py --network {snapshot} --outdir out --seeds 1,2 --video a.avi",
        "generate.py --network absent.pkl --outdir out --seeds 1",
        "gen_video.py --network absent.pkl --output a.mp4 --seeds 1,2",
        "style_mixing.py --network absent.pkl --outdir out --rows 1 --cols 2",
        "diagnose.py --network absent.pkl --outdir out",
        "directions.py --network absent.pkl --outdir out",
        "projector.py --network {snapshot} --outdir out --target absent.png",
        "blend.py --network {snapshot} --network absent.pkl --dest a.pkl",
        "calc_metrics.py --network absent.pkl",
        "legacy.py --source absent.pkl --dest a.pkl",
    ],
)
def test_a_refusal_does_not_wait_for_torch(tmp_path, command):
    script, *words = (word.format(snapshot=RGB) for word in command.split())
    result = python("-X", "importtime", ROOT / script, *words, cwd=tmp_path)
    imported = {line.rpartition(" ")[2] for line in result.stderr.splitlines()}
    assert result.returncode == 2 and "Error: " in result.stderr
    assert "click" in imported and "torch" not in imported
