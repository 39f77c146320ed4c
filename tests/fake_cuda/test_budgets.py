"""What a steady step may do, with full-size networks on hollow cards."""

import json

import pytest

from tests.support.commands import train
from training.launch.task import CONTEXT_MIB
from training.planning.workload import NCCL_MIB

pytestmark = pytest.mark.fake_cuda

WARM_UP_STEPS, STEPS, ADA_INTERVAL = 18, 34, 4  # The steady ones are a whole cycle, with both regularisers.


@pytest.mark.parametrize(("resolution", "batch"), [(256, 32), pytest.param(1024, 8, marks=pytest.mark.exhaustive)])
# Where a rank's passes differ in size, the allocator's gaps vary more, and the prediction allows for the widest.
@pytest.mark.parametrize(
    ("sharing", "least_used"),
    [
        ("--balance-fakes 1", 0.6),
        pytest.param("--balance-fakes 0", 0.7, marks=pytest.mark.exhaustive),
        pytest.param("--invariant --graphs 0", 0.6, marks=pytest.mark.exhaustive),
    ],
)
def test_a_steady_step_neither_waits_nor_allocates_and_takes_the_predicted_memory(
    rig, tmp_path, resolution, batch, sharing, least_used
):
    machine = rig(hollow=True)
    flags = f"--resolution {resolution} --batch {batch} --kimg {STEPS * batch / 1000} --subset 48 --precision fp16"
    folder = train(tmp_path, *flags.split(), *sharing.split(), env=machine.environment)

    for rank in json.loads((folder / "plan.json").read_text())["ranks"]:
        steps = [line for line in machine.steps() if line["rank"] == rank["rank"]]
        assert [line["step"] for line in steps] == list(range(STEPS))
        for line in steps[WARM_UP_STEPS:]:
            assert line["own_launches"] and line["collectives"] and line["pinned_uploads"], line
            assert (line["pageable_uploads"], line["mallocs"]) == (0, 0), line
            # Before every fourth step the host reads one number, from which ADA moves p.
            assert line["waits"] == (line["step"] % ADA_INTERVAL == 0), line
        # The fake's cuDNN takes no workspace, for which the prediction leaves room.
        reserved, predicted = (
            max(line["reserved_mib"] for line in steps),
            rank["predicted_mib"] - CONTEXT_MIB - NCCL_MIB,
        )
        assert least_used * predicted <= reserved <= predicted


def test_a_replayed_step_uploads_only_its_images_and_one_table(rig, tmp_path):
    machine = rig(hollow=True)
    flags = f"--resolution 32 --cmax 8 --batch 10 --kimg {STEPS / 100} --cond 1 --augpipe bgcfnc --graphs 1".split()
    train(tmp_path, *flags, env=machine.environment)
    steady = [line for line in machine.steps() if line["step"] >= WARM_UP_STEPS]
    assert len(steady) == 2 * (STEPS - WARM_UP_STEPS)
    for line in steady:
        assert (line["pinned_uploads"], line["pageable_uploads"], line["mallocs"]) == (2, 0, 0), line
        assert line["graph_launches"] and line["own_launches"] <= 4, line  # Adam's
        assert line["waits"] == (line["step"] % ADA_INTERVAL == 0), line
