import json
import os

import pytest
import torch

import gpu_planner
from tests.support.commands import assert_refused, python
from tests.support.drawn import RGB, pixels
from tests.support.fake_cuda.machine import FakeCard, fake_uuid, machine
from torch_utils.kernels.calls import KernelError
from training.networks.generator import Synthesis

SEEDS = ("generate", "--network", RGB, "--seeds", "1-5", "--outdir")

# Up to where torch would start.
ON_A_MACHINE = """
import logging, os, sys, gpu_planner
logging.basicConfig(level='INFO')
from training.inference import device
device.check_torch = lambda cards: print("checked", *[card.index for card in cards])
device._prepared_device = lambda card: print(card.index, os.environ["CUDA_VISIBLE_DEVICES"], "torch" in sys.modules)
with device.one_card(device.CardSettings()):
    del os.environ["CUDA_VISIBLE_DEVICES"]  # to look as another run would
    print([len(card.holders) for card in gpu_planner.list_cards()])
"""


def test_the_best_free_card_alone_is_claimed_checked_and_shown_to_cuda():
    cards = [FakeCard(), FakeCard("Tesla P40", 24576, (6, 1), used_mib=20000), FakeCard("Tesla P40", 24576, (6, 1))]
    result = python("-c", ON_A_MACHINE, env=machine(cards))
    assert result.stdout.splitlines() == ["checked 2", f"2 {fake_uuid(2)} False", "[0, 0, 1]"], result.stderr
    assert "Using card 2 (Tesla P40)" in result.stderr


def test_a_claimed_card_is_passed_over_or_waited_for(run):
    with gpu_planner.claim_cards([0], rig="p40,p100"):
        assert "Using card 1 (Tesla P100-PCIE-16GB), simulated" in run(*SEEDS, "out", "--rig", "p40,p100").stderr
        assert_refused(run(*SEEDS, "out", "--rig", "p40,p100", "--gpus", "0,"), "claimed", "--wait", status=75)
    assert_refused(run(*SEEDS, "out", "--rig", "p40,p100", "--gpus", "2"), "uses one card")


def test_while_training_holds_every_card_spare_memory_or_the_cpu_is_used_and_named(run, tmp_path, monkeypatch, caplog):
    def said(*used_mib):
        cards = [{"name": "Tesla P100", "memory_mib": 16384, "used_mib": used} for used in used_mib]
        (rig := tmp_path / "rig.json").write_text(json.dumps({"cards": cards}))
        with gpu_planner.claim_cards("all", rig=str(rig)):
            assert run(*SEEDS, "out", "--rig", rig).returncode == 0
        return caplog.messages[-1]

    assert "using 3 GiB of spare memory beside your run on card 1" in said(12288, 10240)
    assert "Using the CPU: no card is free" in said(15000, 14000)
    monkeypatch.setattr("gpu_planner.claims.waiting.user_name", lambda: "another user")
    assert "Using the CPU: no card is free" in said(0, 0)
    assert run(*SEEDS, "out", "--rig", "p40", "--gpus", "cpu").returncode == 0 and "--gpus cpu" in caplog.messages[-1]


@pytest.mark.parametrize(
    "command", ["train.py --dry-run --gpus CPU", "-m gpu_planner plan --gpus cpu", "-m gpu_planner run --gpus cpu true"]
)
def test_the_cpu_can_be_asked_for_beside_free_cards(command):
    result = python(*command.split(), env=machine([FakeCard()]))
    assert result.returncode == 0 and "Using the CPU: --gpus cpu" in result.stdout + result.stderr


def test_batches_are_halved_until_they_fit(run, monkeypatch):
    run(*SEEDS, "spacious")
    sizes, forward, room = [], Synthesis.forward, 1

    def cramped(self, ws, **options):
        sizes.append(len(ws))
        if len(ws) > room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(self, ws, **options)

    monkeypatch.setattr(Synthesis, "forward", cramped)
    run(*SEEDS, "cramped")
    assert sizes == [5, 2, 1, 1, 1, 1, 1]
    assert all(
        abs(pixels(f"cramped/{name}") - pixels(f"spacious/{name}")).max() <= 1 for name in os.listdir("spacious")
    )
    room = 0
    assert_refused(run(*SEEDS, "none"), "too little memory", status=1)


def test_kernels_that_do_not_build_are_done_without_quietly(run, monkeypatch, recwarn):
    def no_compiler(device):
        raise KernelError("there is no C++ compiler")

    monkeypatch.setattr("torch_utils.kernels.dispatch._chosen", {})
    monkeypatch.setattr("torch_utils.ops.enabling._native_backend", no_compiler)
    result = run(*SEEDS, "out")
    assert (result.returncode, result.stderr, len(os.listdir("out")), len(recwarn)) == (0, "", 5, 0)


@pytest.mark.gpu
def test_a_card_draws_the_cpus_pictures(tmp_path):
    for name, env in (("card", {}), ("cpu", {"CUDA_VISIBLE_DEVICES": ""})):
        result = python("generate.py", *SEEDS[1:], tmp_path / name, "--share-gpus", env=env)
        assert result.returncode == 0 and f"Using {'card' if name == 'card' else 'the CPU'}" in result.stderr
    assert abs(pixels(tmp_path / "card/seed0003.png") - pixels(tmp_path / "cpu/seed0003.png")).max() <= 1
