"""Every command but training, on the cards. The `gpu` tests have --deterministic, --benchmark and --self-test."""

import json

import pytest

from tests.support.commands import python
from tests.support.drawn import RGB, generator, pixels
from tests.support.fake_cuda.rig import served_rigs
from tests.support.weights import add_vgg16
from training.data.dataset import SAMPLE

pytestmark = pytest.mark.fake_cuda


def on_cards_and_cpu(rig, tmp_path, *arguments):
    """Each has its own folder, in place of {}. Returns the folder and the output of each."""
    for name, env in (("cards", rig.environment), ("cpu", {"CUDA_VISIBLE_DEVICES": ""})):
        result = python(*(str(argument).replace("{}", str(tmp_path / name)) for argument in arguments), env=env)
        assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr
        yield tmp_path / name, result.stdout
    working = [ledger for ledger in rig.ledgers() if ledger.contexts]
    assert working and all(len(ledger.contexts) == 1 and ledger.own_launches for ledger in working)


@pytest.mark.parametrize(
    "command",
    [
        pytest.param("generate.py --seeds 1-2", marks=pytest.mark.every_build),
        "style_mixing.py --rows 1 --cols 2 --styles 0-1",
        pytest.param(
            "projector.py --target {target} --num-steps 2 --save-video 0 --weights {weights}",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_a_card_draws_what_the_cpu_does(rig, tmp_path, command):
    names = {"target": "docs/pictures/samples.png", "weights": add_vgg16(tmp_path / "weights")}
    arguments = (*command.format(**names).split(), "--network", RGB, "--outdir", "{}")
    (cards, _), (cpu, _) = on_cards_and_cpu(rig(), tmp_path, *arguments)
    pictures = [path.name for path in cpu.glob("*.png")]
    assert pictures and all(abs(pixels(cards / name) - pixels(cpu / name)).max() <= 1 for name in pictures)


@pytest.mark.exhaustive
def test_a_card_diagnoses_as_the_cpu_does(rig, tmp_path):
    flags = ("--network", RGB, "--data", SAMPLE, "--num-images", "64", "--json")
    cards, cpu = (json.loads(text) for _, text in on_cards_and_cpu(rig(), tmp_path, "diagnose.py", *flags))
    assert (cards["findings"], cards["variety"]) == (cpu["findings"], pytest.approx(cpu["variety"], rel=1e-2))


def test_two_cards_score_as_the_cpu_does(rig, tmp_path):
    flags = ("--network", RGB, "--metrics", "ppl2_wend", "--num-images", "10", "--weights", add_vgg16(tmp_path / "w"))
    cards, cpu = (json.loads(text) for _, text in on_cards_and_cpu(rig(), tmp_path, "calc_metrics.py", *flags))
    # A difference of two float32 images, 1e-4 apart, keeps about three digits.
    assert cards["num_gpus"] == 2 and cards["results"] == pytest.approx(cpu["results"], rel=1e-2)


@pytest.mark.every_build
def test_the_commands_that_need_no_card_open_none(rig, tmp_path):
    machine, name = rig(), served_rigs()[0][1].name
    for command, words in (
        ("-m gpu_planner doctor", "has code for every card"),
        ("-m gpu_planner list", name),
        ("-m gpu_planner plan --batch 32", name),
        ("-m gpu_planner watch --count 1", name),
        ("train.py --dry-run --batch 32", name),
        (f"legacy.py --source {RGB} --dest {tmp_path}/ours.pkl", ""),
        (f"dataset_tool.py --source docs/pictures --dest {tmp_path}/d.zip --transform center-crop --resolution 8", ""),
    ):
        result = python(*command.split(), env=machine.environment)
        assert result.returncode == 0 and words in result.stdout, result.stdout + result.stderr
    assert generator(tmp_path / "ours.pkl").img_resolution and (tmp_path / "d.zip").exists()
    assert machine.ledgers() and not any(ledger.contexts for ledger in machine.ledgers())
