import dataclasses
import math

import pytest

from dnnlib.errors import InputError
from tests.support.commands import inputs_for
from training.config.derivation import make_recipe, upstream_difference
from training.config.run_config import RunConfig
from training.config.sizes import ImageShape


def recipe(resolution=256, cards=None, transfer=False, **flags):
    return make_recipe(
        RunConfig(**flags), ImageShape.square(3, resolution), cards, (lambda base: {}) if transfer else None
    )


@pytest.mark.parametrize(
    ("cfg", "resolution", "row"),
    [
        ("stylegan2", 256, (32, 4, 32768, 8, 0.002, 10, 10, None, 25000)),
        ("paper256", 256, (64, 8, 16384, 8, 0.0025, 1, 20, None, 25000)),
        ("paper512", 512, (64, 8, 32768, 8, 0.0025, 0.5, 20, None, 25000)),
        ("paper1024", 1024, (32, 4, 32768, 8, 0.002, 2, 10, None, 25000)),
        ("cifar", 32, (64, 32, 32768, 2, 0.0025, 0.01, 500, 0.05, 100000)),
        ("auto", 256, (64, 4, 16384, 2, 0.0025, 0.2048, 20, 0.05, 25000)),
        ("auto", 512, (64, 4, 32768, 2, 0.0025, 0.8192, 20, 0.05, 25000)),
        ("auto", 1024, (32, 4, 32768, 2, 0.002, 6.5536, 10, 0.05, 25000)),
    ],
)
def test_the_published_recipes(cfg, resolution, row):
    r = recipe(resolution, cfg=cfg)
    found = r.batch, r.group, r.channel_base, r.mapping_layers, r.g_lr, r.gamma, r.ema_kimg, r.ema_ramp, r.kimg
    assert found == pytest.approx(row) and r.d_lr == r.g_lr
    assert (r.pl_weight, r.mixing, r.d_architecture) == ((0, 0, "orig") if cfg == "cifar" else (2, 0.9, "resnet"))


def test_auto_follows_the_stated_cards_or_the_batch():
    assert [recipe(1024, cards).batch for cards in (1, 3, 100)] == [4, 12, 100]
    assert (recipe(batch=2).group, recipe(batch=16).gamma, recipe(batch=16).ema_kimg) == pytest.approx((2, 0.8192, 5))


def test_the_flags_that_give_upstreams_recipe_are_named_and_do_give_it():
    def difference(cards, **flags):
        return upstream_difference(recipe(1024, cards, **flags), RunConfig(**flags), ImageShape.square(3, 1024), cards)

    assert difference(None).endswith("--batch 4 --gamma 52.4288 --ema-kimg 1.25")
    assert difference(2, batch=32).endswith("add: --gamma 26.2144 --ema-kimg 2.5")
    assert difference(None, batch=4) is difference(8) is difference(2, batch=32, gamma=1, ema_kimg=2.5) is None


def test_transfer_fp32_and_augmentation_flags():
    assert (recipe(transfer=True).ada_kimg, recipe(transfer=True).ema_ramp) == (100, None)
    assert (recipe().conv_clamp, recipe(fp32=True).conv_clamp, recipe(fp32=True).num_fp16_res) == (256, None, 0)
    assert (recipe(aug="fixed", p=0.2).augment_p, recipe(aug="fixed", p=0.2).ada_target) == (0.2, None)
    assert (recipe(aug="noaug").transforms, recipe(augpipe="filter").transforms) == ((), ("imgfilter",))


@pytest.mark.parametrize(
    ("kimg", "batch", "steps"), [(0.544, 32, 17), (0.545, 32, 18), (2.007, 1, 2007), (1e-12, 4, 1)]
)
def test_training_stops_at_the_first_step_that_reaches_kimg(kimg, batch, steps):
    assert recipe(kimg=kimg, batch=batch).steps == steps


@pytest.mark.parametrize(
    "change",
    [{"batch": 0}, {"batch": 2.5}, {"gamma": math.nan}, {"kimg": math.inf}, {"mixing": 1.5}, {"transforms": ("blur",)}],
    ids=str,
)
def test_a_recipe_is_checked_when_it_is_made(change):
    with pytest.raises(InputError, match=f"recipe's {next(iter(change))} cannot"):
        dataclasses.replace(recipe(), **change)


@pytest.mark.parametrize(
    ("flags", "note"),
    [
        ("", "On one card, which is its default, NVIDIA's trainer derives other values from these flags."),
        ("--gpus 2 --batch 32", "On 2 cards, NVIDIA's trainer derives other values from these flags."),
        ("--gpus 8", None),
    ],
)
def test_the_note_on_nvidias_values_says_for_how_many_cards_they_are(flags, note):
    notes = inputs_for(f"--resolution 1024 --rig 8xp100 {flags}").notes
    assert [line.partition(" For those")[0] for line in notes if "NVIDIA's" in line] == ([note] if note else [])
