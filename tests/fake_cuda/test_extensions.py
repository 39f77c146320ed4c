"""Extensions on cards: through the trials, NCCL and CUDA graphs."""

from dataclasses import replace

import pytest

from tests.support.commands import SPECK, assert_same_networks, python, train
from tests.support.extensions import every_function
from tests.support.fake_cuda.rig import served_rigs

pytestmark = pytest.mark.fake_cuda

FLAGS = (*SPECK, *"--resolution 8 --subset 16 --precision fp64 --aug noaug --cond 1 --graphs 1".split())


def train_on(machine, outdir, *flags):
    result = python("train.py", "--outdir", outdir, *FLAGS, *flags, env=machine.environment)
    assert result.returncode == 0 and "Restart" not in result.stderr, result.stdout + result.stderr
    return max(outdir.iterdir()), result.stdout + result.stderr


@pytest.mark.exhaustive
def test_three_cards_with_graphs_give_the_weights_of_one_rank_on_the_cpu(rig, tmp_path):
    flags = ("--batch", "6", "--kimg", "0.018", "--extend", every_function(tmp_path))
    smaller, larger = served_rigs()[0]
    machine = rig((smaller, larger, replace(smaller)))
    folder, output = train_on(machine, tmp_path / "cards", *flags, "--batch-split", "3,2,1")
    assert "CUDA graphs: on ranks 0, 1, 2" in output and "Warning" not in output, output
    assert_same_networks(folder, train(tmp_path / "cpu", *FLAGS[:-2], *flags, "--gpus", "cpu", "--in-process"))


def test_a_function_that_graphs_cannot_follow_costs_one_line(rig, tmp_path):
    (path := tmp_path / "mine.py").write_text("def augment(images, context): return images * (1 + context.kimg)")
    _, output = train_on(rig(hollow=True), tmp_path / "runs", "--gpus", "1", "--kimg", "0.004", "--extend", path)
    (warning,) = (line for line in output.splitlines() if "Warning" in line)
    assert "does without CUDA graphs: the extension's augment cannot be captured: it reads context.kimg" in warning


def test_a_tensor_that_was_left_on_the_host_is_blamed_on_its_function(rig, tmp_path):
    (path := tmp_path / "mine.py").write_text("import torch\ndef augment(x, context): return x - torch.zeros(3, 1, 1)")
    flags = (*FLAGS, "--gpus", "1", "--extend", path, "--outdir", tmp_path / "runs")
    result = python("train.py", *flags, env=rig(hollow=True).environment)
    assert result.returncode == 2 and "augment failed at line 2" in result.stderr, result.stderr
    assert "Traceback" not in result.stderr and "kernels" not in result.stderr
