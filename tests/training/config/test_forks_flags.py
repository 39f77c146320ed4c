"""The command lines that people bring from the forks of NVIDIA's trainer."""

import pytest
import torch

from dnnlib.errors import InputError
from tests.support.commands import assert_refused, config_for, inputs_for, python
from tests.support.ranks import Bench, small_recipe


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ("--lrate=0.001", {"g_lr": 0.001, "d_lr": 0.001}),
        ("--cfg=24gb-gpu", {"batch": 8, "group": 8, "gamma": 10}),
        (
            "--freezeD=2 --freezeM=1 --freezeE=True --cond=1",
            {"frozen_layers": 2, "frozen_mapping": 1, "frozen_embedding": True},
        ),
        ("--aug=fixed", {"augment_p": 0.2, "ada_target": None}),
        ("--aug=fixed --initstrength=0.3", {"augment_p": 0.3}),
        ("--blur_percent=10 --kimg=500", {"blur_kimg": 50}),
        ("--cfg=auto --z_dim=8", {"latent_dim": 8, "w_dim": 512}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_flag_sets_what_it_does_in_its_fork(flags, fields):
    assert vars(inputs_for(f"--dry-run {flags}").recipe).items() >= fields.items()


@pytest.mark.parametrize("flags", ["--p 0.5", "--aug noaug --target 0.5", "--aug noaug --initstrength 0.5"])
def test_a_setting_for_another_mode_of_augmentation_is_dropped_with_a_warning(flags):
    inputs = inputs_for(f"--dry-run {flags}")
    assert inputs.recipe.augment_p == 0 and any(f"{flags.split()[-2]} has no effect" in note for note in inputs.notes)


def test_stylegan3s_flags_get_the_line_about_its_ema_and_following_it_silences_it():
    flags = "--dry-run --cfg stylegan2 --batch 16 --cbase 16384"
    (line,) = [note for note in inputs_for(flags).notes if "EMA" in note]
    assert line.endswith("add: --ema-kimg 5 --ema-ramp 0.05")
    assert not [note for note in inputs_for(f"{flags} {line.partition('add: ')[2]}").notes if "EMA" in note]


def test_what_we_do_not_have_is_refused_by_name():
    assert_refused(python("train.py", "--topk", 0.9), "--topk")
    with pytest.raises(InputError, match="only StyleGAN2"):
        config_for("--cfg", "stylegan3-t")
    with pytest.raises(InputError, match="--data takes one value"):
        config_for("--data", "a", "--data=b")


def test_frozen_mapping_layers_stay_and_the_rest_learn():
    bench = Bench(small_recipe(4, frozen_mapping=1), [4], 4)
    before = {name: value.clone() for name, value in bench.state.G.mapping.named_parameters()}
    after = dict(bench.run(2).G.mapping.named_parameters())
    assert {name.partition(".")[0] for name in before if torch.equal(before[name], after[name])} == {"fc0"}


def test_the_blur_changes_the_first_steps_and_is_gone_at_its_end():
    def after_a_step(first_step, **fields):
        bench = Bench(small_recipe(4, **fields))
        bench.state.step = first_step
        return bench.run(1).D.b16.conv0.weight

    assert not torch.equal(after_a_step(0, blur_kimg=0.008), after_a_step(0))
    assert torch.equal(after_a_step(2, blur_kimg=0.008), after_a_step(2))
