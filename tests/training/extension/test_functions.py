"""What an extension's functions do to the step."""

import pytest
import torch

from tests.support.backends import relative_error
from tests.support.commands import inputs_for
from tests.support.extensions import DIFFAUGMENT, every_function
from tests.support.ranks import Bench, on_ranks, small_recipe
from torch_utils.statistics import combine
from training import InputError
from training.config.extension_file import ExtensionFile
from training.draws import Draws
from training.engine.schedule import MicroBatchSizes
from training.extension.functions import Context, UserFunctions
from training.planning.memory_model import MemoryModel


def recipe_with(path, batch=4, **changes):
    return small_recipe(batch, extension=ExtensionFile.read(str(path)), **changes)


def gradients(recipe, **settings):
    return Bench(recipe, side=8, **settings).gradients()


@pytest.mark.parametrize(("names", "phase"), [(["generator_loss"], "Gmain"), (["real_loss", "fake_loss"], "Dmain")])
def test_three_times_the_usual_loss_triples_that_phases_gradient_and_no_other(extension, names, phase):
    signs = {"generator_loss": -1, "real_loss": -1, "fake_loss": 1}
    code = "".join(f"def {name}(x): return 3 * torch.log1p(torch.exp({signs[name]} * x))\n" for name in names)
    found, usual = gradients(recipe_with(extension(code))), gradients(small_recipe(4))
    for name, gradient in usual.items():
        assert relative_error(found[name], gradient * (3 if name == phase else 1)) < 1e-12, name


def test_the_image_loss_adds_its_gradient_on_the_fakes_before_augmentation(extension):
    recipe = recipe_with(extension("def image_loss(images, context): return images.square().mean((1, 2, 3))"))
    bench = Bench(recipe, side=8, micro_batch=3)
    added = bench.gradients()["Gmain"] - gradients(small_recipe(4))["Gmain"]

    # The expected gradient comes from plain autograd through a generator that has drawn the same fakes.
    plain, fakes = Bench(small_recipe(4), side=8), []
    draw = plain.state.G.synthesis.draw

    def keep(*arguments):
        fakes.append(draw(*arguments))
        raise StopIteration

    plain.state.G.synthesis.draw = keep
    with pytest.raises(StopIteration):
        plain.gradients()
    loss = fakes[0].square().mean()
    loss.backward()
    assert relative_error(added, plain.state.g_optimiser.take_gradient(added[:0])) < 1e-10
    assert bench.trainer.statistics.take()["Loss/G/image_loss"].total == pytest.approx(4 * loss.item())


def test_augment_comes_after_adas_on_all_that_the_discriminator_sees(extension):
    bench = Bench(recipe_with(extension("def augment(images, context): return images * 0 + 7")), side=8)
    seen, trunk = [], bench.state.D.trunk
    bench.state.D.trunk = lambda images, numerics: seen.append(images.detach()) or trunk(images, numerics)
    bench.run(1)
    assert sum(map(len, seen)) == 4 * 4 and all((images == 7).all() for images in seen)


def test_the_context_has_the_samples_labels_and_the_steps_p_and_kimg(extension, monkeypatch):
    monkeypatch.setattr(torch, "noted", noted := [], raising=False)
    code = "def augment(images, c): torch.noted.append((c.labels, c.p, c.kimg)); return images"
    bench = Bench(recipe_with(extension(code)), side=8, classes=3)
    bench.state.step = 1
    classes = bench.reals().indices % 3
    bench.run(1)
    _, of_reals, _ = noted
    assert of_reals[0].argmax(1).tolist() == classes.tolist() and of_reals[1:] == (0.6, 0.004)


def test_lr_factor_scales_both_updates_of_its_own_step(extension):
    def weights(recipe, steps):
        state = Bench(recipe, side=8).run(steps)
        return torch.cat([state.g_optimiser.weights, state.d_optimiser.weights])

    scheduled = recipe_with(extension("def lr_factor(kimg): return 0.5 if kimg < 0.004 else 0"), g_lr=0.002, d_lr=0.004)
    assert torch.equal(weights(scheduled, 3), weights(small_recipe(4, g_lr=0.001, d_lr=0.002), 1))


def test_three_ranks_with_any_shares_and_micro_batches_train_as_one_does(tmp_path):
    recipe = recipe_with(every_function(tmp_path), 7, transforms=("xflip",))
    fakes = {"Gmain": [0, 5, 2], "Greg": [3, 0, 0], "Dmain": [2, 2, 3]}
    sizes = MicroBatchSizes(1, 1), MicroBatchSizes(2, 2, early_reals=True), MicroBatchSizes(4, 2)

    def trained(group=None, shares=None, **split):
        bench = Bench(recipe, shares, process_group=group, classes=3, side=8, **split)
        return bench.run(2), bench.trainer.statistics.take()

    alone, expected = trained()
    results = on_ranks(3, lambda group: trained(group, [1, 6, 0], fakes=fakes, batch_sizes=sizes[group.rank]))
    torch.testing.assert_close(results[0][0].tensors(), alone.tensors(), rtol=1e-7, atol=1e-9)
    found = combine(figures for _, figures in results)
    for name, moments in expected.items():
        assert found[name] == pytest.approx(moments, rel=1e-7), name


def test_a_mistake_that_only_shows_later_is_still_reported_by_name(extension):
    code = "def image_loss(images, c): return images.mean((1, 2, 3)) if c.kimg == 0 else images.mean()"
    with pytest.raises(InputError, match=r"image_loss returned the shape \[\]"):
        Bench(recipe_with(extension(code)), side=8).run(2)


def test_diffaugment_shifts_by_up_to_an_eighth_and_cuts_out_up_to_a_quarter():
    draws = Draws(0, 0, "", tuple(range(500)), torch.device("cpu"), torch.float64)
    images = torch.full((500, 3, 16, 16), 2.0, dtype=torch.float64)
    result = UserFunctions(ExtensionFile.read(str(DIFFAUGMENT)))("augment", images, Context("", draws, None, 0, 0))
    blank = result[:, 0] == 0
    assert set(blank.all(1).sum(1).tolist()) == set(blank.all(2).sum(1).tolist()) == {0, 1, 2}
    unshifted = blank[~blank.all(1).any(1) & ~blank.all(2).any(1)].sum((1, 2))
    assert unshifted.min() >= 16 and unshifted.max() == 64


def peak_of_gmain(flags):
    inputs = inputs_for(
        f"--cfg auto --resolution 8 --cbase 32 --cmax 4 --batch 4 --aug noaug --z-dim 8 --w-dim 8 {flags}"
    )
    return MemoryModel(inputs.recipe, inputs.dataset, inputs.compute, (6, 0)).phase_bytes(4, 4, master=False)["Gmain"]


def test_the_memory_model_has_room_for_a_loss_that_starts_late_and_for_its_weights(extension):
    path = extension("""
        weights = torch.zeros(1 << 20)
        def image_loss(images, context):
            if context.kimg < 100 or not images.isfinite().all():
                return images.new_zeros(len(images))
            return (images.sum((1, 2, 3))[:, None] + weights).mean(1)
    """)
    # The weights take 4 MiB. Each of the four samples takes as much for its activations, or else for their gradient.
    assert 19 << 20 < peak_of_gmain(f"--extend {path}") - peak_of_gmain("") < 22 << 20
