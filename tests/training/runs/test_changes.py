"""Changing a run's settings and images in flight."""

import dataclasses
import json
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dnnlib.errors import InputError
from tests.support.commands import (
    SPECK,
    assert_refused,
    config_for,
    python,
    statistics,
    train,
    with_faults,
    write_images,
)
from tests.support.ranks import CPU, small_recipe
from training.config.changes import retuned
from training.config.derivation import make_recipe, settings_for
from training.config.sizes import ImageShape
from training.data.loader import batch_indices
from training.engine.state import TrainingState, new_networks
from training.report.charts import changes_of
from training.rundir.checkpoint import checkpoint_at
from training.rundir.record import read_manifest


def test_each_change_is_logged_marked_and_reproduced(tmp_path):
    images = write_images(tmp_path / "images", range(0, 24, 2))
    first = "--name run --nkimg 1 --kimg 1.1 --tick 0.024 --freezed 2 --initstrength 0.25 --img-snap 1 --in-process"
    command = ("--outdir", tmp_path, "--data", images, *SPECK, *first.split())
    assert python("train.py", *command, env=with_faults(tmp_path, "0 2 stop")).returncode == 143
    folder = tmp_path / "run"
    write_images(images, [5, 7])
    flags = "--batch 6 --aug fixed --augpipe bg --ema-kimg 0.01 --mirror 1 --freezed 0 --fp32 1 --kimg 1.04".split()
    assert_refused(python("train.py", "--resume", folder, *flags), "images (14, and 12 before)", "--accept-data-change")
    train(tmp_path, "--resume", folder, *flags, "--accept-data-change", "--in-process")

    ticks = [(line["Progress/kimg"]["mean"], line["Progress/augment"]["mean"]) for line in statistics(folder)]
    assert ticks == [(1.004, 0.25), (1.03, 0.25), (1.042, 0.25)]
    before, after = (checkpoint_at(folder / f"training-state-{step:09}.safetensors").recipe for step in (3, 4))
    assert (before.batch, before.frozen_layers, after.batch) == (4, 2, 6)
    (change,) = changes_of(read_manifest(folder))
    assert change["kimg"] == 1.012 and change["text"] == (
        "--batch changes from 4 to 6. --mirror changes from 0 to 1. --aug changes from ada to fixed. --p is 0.25. "
        "--augpipe changes from bgc to bg. --freezed changes from 2 to 0. --ema-kimg changes from 1.25 to 0.01. "
        "--fp32 changes from 0 to 1. The dataset changes. It goes from 12 to 14 images."
    )
    log = (folder / "log.txt").read_text()
    assert all(sentence in log for sentence in re.split(r"(?<=\.) (?=--|The)", change["text"]))
    assert json.dumps(change) in (folder / "report.html").read_text()

    again = python("train.py", "--reproduce", folder, "--outdir", tmp_path / "again", "--in-process")
    assert again.returncode == 0 and "match at 3 snapshots" in again.stdout, again.stdout + again.stderr
    (images / "004.png").unlink()
    assert_refused(python("train.py", "--reproduce", folder), "on 12 images", "some of them are gone")


@pytest.mark.parametrize(
    ("before", "flags", "after"),
    [
        ("ada", "", {"aug": "ada", "target": 0.6, "initstrength": 0}),
        ("ada", "--aug fixed", {"p": 0.4, "target": None}),
        ("ada", "--aug fixed --p 0", {"p": 0}),
        ("ada", "--aug noaug", {"aug": "noaug", "augpipe": None}),
        ("ada", "--initstrength 0.1", {"initstrength": 0.1}),
        ("noaug", "--aug ada --augpipe bg", {"target": 0.6, "initstrength": 0, "augpipe": "bg"}),
        ("noaug", "--aug fixed --p 0.2", {"p": 0.2, "augpipe": "bgc"}),
        ("fixed --p 0.4", "--p 0.7", {"p": 0.7}),
        ("fixed --p 0.4", "--aug ada --target 0.5", {"initstrength": 0.4, "target": 0.5}),
        ("noaug", "--augpipe bg", "no effect"),
    ],
)
def test_augmentation_changes_from_any_mode_to_any_other(before, flags, after):
    recipe = make_recipe(config_for("--aug", *before.split()), ImageShape.square(3, 32))
    config = config_for("--resume", "run", *flags.split())
    if isinstance(after, str):
        with pytest.raises(InputError, match=after):
            retuned(recipe, config, 5, present_p=0.4)
    else:
        assert settings_for(retuned(recipe, config, 5, present_p=0.4)).items() >= after.items()


def test_fp32_can_be_undone():
    recipe = make_recipe(config_for(), ImageShape.square(3, 32))
    plain = retuned(recipe, config_for("--fp32", "1"), 5, 0)
    assert plain.conv_clamp is None and retuned(plain, config_for("--fp32", "0"), 9, 0) == recipe


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 4)), min_size=1, max_size=5))
def test_whatever_the_batches_the_images_come_in_one_order_and_are_counted_once(stretches):
    recipe, step, seen = small_recipe(4), 0, []
    for batch, steps in stretches:
        recipe = recipe.with_batch(batch, step)
        for _ in range(steps):
            seen += batch_indices(0, step, batch, 7, recipe.image_offset).tolist()
            step += 1
    assert seen == batch_indices(0, 0, len(seen), 7).tolist() and recipe.images_at(step) == len(seen)
    assert dataclasses.replace(recipe, kimg=len(seen) / 1000).steps == step


@pytest.mark.parametrize(("frozen", "keeps_moments"), [(1, False), (2, True), (3, True)])
def test_thawed_layers_do_not_get_a_second_moment_of_zero_that_passes_for_old(frozen, keeps_moments):
    def state(frozen):
        recipe = small_recipe(4, frozen_layers=frozen)
        return TrainingState(new_networks(recipe, ImageShape.square(3, 16), 0), recipe, CPU, torch.float32)

    earlier, later = state(2), state(frozen)
    arrays = {name: np.ones(tensor.shape) for name, tensor in earlier.tensors().items()}
    later.load(arrays, earlier.counters | {"d_updates": 900, "g_updates": 900})
    assert later.d_optimiser.second_moment.unique().tolist() == [keeps_moments]
    assert (later.d_optimiser.updates, later.g_optimiser.updates) == (900 * keeps_moments, 900)
