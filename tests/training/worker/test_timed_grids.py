"""The sample grids that come by the clock."""

import pytest

import training
from tests.support.commands import SPECK_HERE, last_digest, statistics
from training.report.html import grid_kimg
from training.worker import master
from training.worker.decision import Due, Outcome, Request, decide


def test_a_grid_pauses_the_ranks_and_saves_nothing_else():
    decision = decide(Request.GRID, Due())
    assert decision.pause and decision.then is Outcome.CONTINUE
    assert not (decision.checkpoint or decision.snapshot or decision.score)


@pytest.mark.thorough
def test_they_change_no_weight_or_tick_spare_a_snapshots_grid_and_yield_to_img_snap(tmp_path, monkeypatch):
    def train(name, **more):
        """Returns the run, and its grids as they were at the tick of its last step, before that step's own."""
        grids = {}

        def look(event):
            if isinstance(event, training.Tick):
                grids.update({path.name: path.read_bytes() for path in (tmp_path / name).glob("fakes0*")})

        small = SPECK_HERE | {"resume_kimg": 0.988, "kimg": 1.008}
        return training.train(outdir=tmp_path, name=name, on_event=look, **small, **more), grids

    plain, plain_grids = train("plain")
    monkeypatch.setattr(master, "_GRID_SECONDS", 0)
    timed, grids = train("timed")
    assert sorted(map(grid_kimg, grids)) == [0, 0.996, 1, 1.004]
    assert plain_grids == {"fakes000000.png": grids["fakes000000.png"]}
    # The last snapshot's grid has replaced the others of its kimg.
    assert [path.name for path in timed.folder.glob("fakes000001*")] == ["fakes000001.png"]
    assert last_digest(timed.folder) == last_digest(plain.folder)
    assert [line["Progress/kimg"]["mean"] for line in statistics(timed.folder)] == [0.992, 1.008]
    assert list(train("given", img_snap=5)[1]) == ["fakes000000.png"]
