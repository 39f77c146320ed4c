"""The settings that reach into the losses and ADA without any code."""

import pytest

from tests.support.commands import config_for, inputs_for
from tests.support.ranks import Bench, small_recipe
from training import InputError, RunConfig
from training.config.changes import departures, retuned
from training.engine.phases import phases_of


def test_each_flag_sets_its_field_of_the_recipe():
    recipe = inputs_for("--cfg auto --pl-weight 0.5 --style-mixing 0.25 --ada-kimg 50 --max-p 0.7").recipe
    assert (recipe.pl_weight, recipe.mixing, recipe.ada_kimg, recipe.max_p) == (0.5, 0.25, 50, 0.7)


def test_a_path_length_weight_of_0_leaves_that_phase_out():
    names = [phase.name for phase in phases_of(inputs_for("--cfg auto --pl-weight 0").recipe)]
    assert names == ["Gmain", "Dmain", "Dreg"]


def test_ada_stops_at_max_p():
    bench = Bench(small_recipe(2, ada_target=0.6, augment_p=0.5, ada_kimg=0.01, max_p=0.55, transforms=("xflip",)))
    bench.state.D.b4.out.bias.data.fill_(50)
    assert bench.run(4).augment_p == 0.55


def test_a_lower_max_p_holds_from_the_first_step_of_a_continued_run():
    before = inputs_for("").recipe
    after = retuned(before, config_for("--max-p", 0.3), step=10, present_p=0.8)
    assert (after.p_after(before, 0.8), after.p_after(before, 0.2)) == (0.3, 0.2)


def test_a_start_above_max_p_is_refused():
    with pytest.raises(InputError, match=r"--initstrength 0\.5 is above --max-p 0\.4"):
        config_for("--initstrength", 0.5, "--max-p", 0.4)


@pytest.mark.parametrize("flag", ["--ada-kimg", "--max-p"])
def test_adas_settings_are_not_ignored_in_silence_without_ada(flag):
    notes = inputs_for(f"--aug fixed {flag} 1").notes
    assert f"Warning: {flag} has no effect with --aug fixed. It needs --aug ada." in notes


@pytest.mark.parametrize(
    ("typed", "transforms"),
    [
        ("xflip", ("xflip",)),
        ("brightness,blit,xint", ("xflip", "rotate90", "xint", "brightness")),
        ("filter,cutout", ("imgfilter", "cutout")),
    ],
)
def test_augpipe_takes_sets_and_single_transforms(typed, transforms):
    assert inputs_for(f"--augpipe {typed}").recipe.transforms == transforms


def test_another_spelling_of_the_same_transforms_is_no_change():
    recipe = inputs_for("--augpipe bgc").recipe
    assert departures(RunConfig(augpipe=["color", "geom", "blit"]), recipe, {}) == {}
    assert departures(RunConfig(augpipe="color, geom"), recipe, {}).keys() == {"augpipe"}


@pytest.mark.parametrize("typed", ["rotation", "blit,", ""])
def test_an_unknown_transform_is_refused_with_the_known_ones(typed):
    with pytest.raises(InputError, match=r"is unknown.*bgcfnc.*rotate90"):
        RunConfig(augpipe=typed)
