import copy
import math

import numpy as np
import pytest
import torch
from torch import nn

from tests.support.backends import KERNELS, ON_A_CARD, relative_error, running
from tests.support.ranks import Bench, on_ranks, small_recipe
from training.config.sizes import ImageShape
from training.draws import Draws
from training.engine.optimiser import FlatAdam
from training.engine.phases import PHASES, Mean, Pass, Phase
from training.engine.schedule import MicroBatchSizes, choose_micro_batch_sizes
from training.engine.state import new_networks
from training.networks.layers import modulate
from training.networks.numerics import Format, Numerics
from training.networks.styles import find_styles
from training.worker.loop import repair_drift


def test_the_update_is_adam_with_the_lazy_correction():
    torch.manual_seed(0)
    ours = nn.Linear(5, 3).double()
    theirs = copy.deepcopy(ours)
    flat = FlatAdam(ours, 0.002, reg_interval=4)
    adam = torch.optim.Adam(theirs.parameters(), 0.002 * 0.8, (0.0, 0.99**0.8), 1e-8)
    for size in (1, 1e-8, 0, 100):
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            other.grad = torch.randn_like(other) * size
            mine.grad = other.grad.clone() if size else None  # a parameter that is not reached has gradient 0
        flat.update(flat.take_gradient(extra_sums=torch.zeros(0)))
        adam.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-14)


@pytest.mark.parametrize(("changes", "updates"), [({}, (17 + 5, 17 + 2)), ({"pl_weight": 0, "gamma": 0}, (17, 17))])
def test_regularisers_run_lazily_and_not_at_all_with_weight_0(changes, updates):
    state = Bench(small_recipe(2, transforms=(), **changes)).run(17)
    assert (state.g_optimiser.updates, state.d_optimiser.updates) == updates


@pytest.mark.parametrize(("ramp", "keeps"), [(None, [0.5**0.4] * 3), (0.5, [0, 0.5**2, 0.5])])
def test_g_ema_follows_its_half_life_and_ramp(ramp, keeps):
    bench = Bench(small_recipe(4, ema_kimg=0.01, ema_ramp=ramp))
    expected = bench.state.G_ema.synthesis.b4.const.clone()
    for keep in keeps:
        expected = keep * expected + (1 - keep) * bench.run(1).G.synthesis.b4.const
        assert relative_error(bench.state.G_ema.synthesis.b4.const, expected) < 1e-14
    assert torch.equal(bench.state.G_ema.mapping.w_avg, bench.state.G.mapping.w_avg)


def test_w_avg_and_pl_mean_move_towards_the_batchs_means():
    bench = Bench(small_recipe(6, g_lr=0), micro_batch=1)
    state, expected = bench.run(1), 0
    for phase, count in (("Gmain", 6), ("Greg", 3), ("Dmain", 6)):
        z = Draws(0, 0, phase, tuple(range(count)), bench.device, torch.float64).normal("z", 8)
        expected = 0.995 * expected + 0.005 * state.G.mapping(z, None)[:, 0].mean(0)
    assert relative_error(state.G.mapping.w_avg, expected) < 1e-12

    single = Bench(small_recipe(2))  # one path-length sample, whose penalty at pl_mean 0 is its length squared
    pl_mean = float(single.run(1).pl_mean)
    assert pl_mean == pytest.approx(0.01 * single.trainer.statistics.take()["Loss/pl_penalty"].total ** 0.5)


@pytest.mark.parametrize(
    ("logit", "start", "expected"),
    [(50, 0.5, 0.5 + 2 * 16 / 500000), (-50, 0.5, 0.5 - 2 * 16 / 500000), (50, 1, 1), (-50, 0, 0)],
)
def test_ada_moves_p_every_four_steps_within_0_and_1(logit, start, expected):
    bench = Bench(small_recipe(4, ada_target=0.6, augment_p=start))
    bench.state.D.b4.out.bias.data.fill_(logit)
    assert bench.run(3).augment_p == start
    assert (float(bench.state.sign_sum), bench.state.sign_count) == (math.copysign(16, logit), 16)  # Dreg's too
    assert bench.run(6).augment_p == pytest.approx(expected, abs=1e-12)


def with_an_idle_phase(monkeypatch, place, network="D", **details):
    idle = Phase("Idle", network, 1, (Pass("reals", d=3),), lambda losses: lambda reals, sums, scale: None, **details)
    monkeypatch.setattr("training.engine.phases.PHASES", (*PHASES[:place], idle, *PHASES[place:]))


def trained_while_p_rises():
    recipe = small_recipe(4, ada_target=0.6, augment_p=0.5, ada_kimg=0.5, g_lr=0, d_lr=0, transforms=("xflip",))
    bench = Bench(recipe, side=8)
    bench.state.D.b4.out.bias.data.fill_(50)  # Every real logit is positive, so p must rise twice.
    return bench.run(9)


@pytest.fixture(scope="module")
def usual():
    return trained_while_p_rises()


@pytest.mark.parametrize("network", ["G", "D"])
@pytest.mark.parametrize("place", range(len(PHASES) + 1))
def test_a_new_phase_disturbs_no_running_mean_that_it_does_not_feed(monkeypatch, usual, place, network):
    with_an_idle_phase(monkeypatch, place, network)
    state = trained_while_p_rises()
    assert state.optimisers[network].updates == usual.optimisers[network].updates + 9
    assert state.augment_p == pytest.approx(0.5 + 2 * 16 / 500)
    assert (float(state.sign_sum), state.sign_count) == (4, 4) and state.pl_mean == usual.pl_mean
    assert torch.equal(state.G.mapping.w_avg, usual.G.mapping.w_avg)
    assert torch.equal(state.G_ema.mapping.w_avg, usual.G.mapping.w_avg)


@pytest.mark.parametrize("mean", Mean)
def test_a_phase_that_is_to_feed_a_mean_and_does_not_is_refused(monkeypatch, mean):
    with_an_idle_phase(monkeypatch, len(PHASES), feeds=(mean,))
    with pytest.raises(ValueError, match=f"Idle is to feed {mean.value}"):
        Bench(small_recipe(2)).run(1)


def test_nine_samples_in_ten_mix_styles_from_a_uniform_cut(monkeypatch):
    bench, seen = Bench(small_recipe(2000, transforms=()), side=8), []
    draw = bench.state.G.synthesis.draw
    monkeypatch.setattr(bench.state.G.synthesis, "draw", lambda ws, *rest: seen.append(ws) or draw(ws, *rest))
    bench.trainer.compute_gradient(bench.trainer.phases[0], bench.reals())
    from_first = (seen[0] == seen[0][:, :1]).all(2)
    assert torch.equal(from_first, from_first.cummin(1).values)
    assert np.bincount(from_first.sum(1)) / 2000 == pytest.approx([0, 0.3, 0.3, 0.3, 0.1], abs=0.03)


def test_no_two_draws_of_a_step_share_a_key(monkeypatch):
    keys, draw = [], Draws._draw
    monkeypatch.setattr(
        Draws, "_draw", lambda self, *a, **k: keys.append((self.step, self.phase, a[0])) or draw(self, *a, **k)
    )
    Bench(small_recipe(4)).run(2)
    assert len(keys) == len(set(keys)) > 30


@pytest.mark.parametrize(
    ("count", "frozen"),
    [
        (3, ["b16.fromrgb", "b16.conv0", "b16.conv1"]),
        (99, [f"b{s}.{n}" for s in (16, 8) for n in ("conv0", "conv1", "skip")] + ["b16.fromrgb"]),
    ],
)
def test_freeze_d_holds_the_first_layers_and_never_the_head(count, frozen):
    bench = Bench(small_recipe(4, frozen_layers=count), micro_batch=3)
    before = copy.deepcopy(bench.state.D.state_dict())
    unchanged = {name for name, value in bench.run(2).D.named_parameters() if torch.equal(value, before[name])}
    assert {name.rpartition(".")[0] for name in unchanged} == set(frozen)


@pytest.mark.parametrize("way", KERNELS)
def test_a_whole_step_through_the_kernels_matches_plain_pytorch(way):
    with running("plain"):
        expected = Bench(small_recipe(3), classes=3).run(1)
    with running(way) as device:
        found = Bench(small_recipe(3), classes=3, device=device).run(1)
    for name in ("G", "D", "G_ema"):
        torch.testing.assert_close(
            getattr(found, name).cpu().state_dict(), getattr(expected, name).state_dict(), rtol=0, atol=1e-8
        )


@pytest.mark.parametrize("way", ["plain", "c++", *ON_A_CARD])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("half", "limit"), [(torch.float16, 0.05), (torch.bfloat16, 0.2)])
def test_16_bit_gradients_stay_close_to_float32s(way, layout, half, limit):
    """Rounding flips a few leaky ReLUs, so the error is about the square root of the type's precision."""
    recipe = small_recipe(16, channel_base=256, channel_max=16)
    with running(way) as device:
        if half == torch.bfloat16 and device.type == "cuda" and torch.cuda.get_device_capability() < (8, 0):
            pytest.skip("this card has no bfloat16")
        expected = Bench(recipe, dtype=torch.float32, device=device).gradients()
        found = Bench(
            recipe, micro_batch=5, dtype=torch.float32, device=device, numerics=Numerics(half, layout)
        ).gradients()
    for phase in ("Gmain", "Greg", "Dmain", "Dreg"):
        assert 0 < (found[phase] - expected[phase]).norm() / expected[phase].norm() < limit, phase


@pytest.mark.parametrize("way", ["c++", ON_A_CARD[0]])
@pytest.mark.parametrize("contrast", [16, 1 / 256])
def test_float16_keeps_the_path_length_gradient_of_the_top_blocks_biases(way, contrast):
    """Paths are short where the images have little contrast, and this gradient falls with the square of that."""

    def biases(dtype, numerics):
        recipe = small_recipe(4, channel_base=1024, channel_max=16)
        bench = Bench(recipe, side=64, micro_batch=1, dtype=dtype, device=device, numerics=numerics)
        for side in bench.state.G.synthesis.block_resolutions:
            getattr(bench.state.G.synthesis, f"b{side}").torgb.weight.data *= contrast
        (phase,) = (phase for phase in bench.trainer.phases if phase.name == "Greg")
        gradient = bench.trainer.compute_gradient(phase, bench.reals()).values.double()
        parts = gradient.split([parameter.numel() for parameter in bench.state.g_optimiser.parameters])
        named = dict(zip(bench.state.g_optimiser.moments(), parts, strict=True))
        return [torch.cat([named[f"synthesis.b{side}.conv{n}.bias"] for n in (0, 1)]) for side in (32, 64)]

    with running(way) as device:
        pairs = zip(biases(torch.float32, Numerics(torch.float16)), biases(torch.float64, Numerics()), strict=True)
    for found, expected in pairs:
        assert (found - expected).norm() / expected.norm() < 0.02


def test_large_styles_and_weights_do_not_overflow_16_bits():
    torch.manual_seed(0)
    G = new_networks(small_recipe(2, channel_base=1024, channel_max=64), ImageShape.square(3, 16), 0).G.requires_grad_(
        False
    )
    layer = G.synthesis.b8.conv1
    layer.weight *= 300
    x, ws = 200 * torch.rand(2, 64, 8, 8), 1000 * torch.randn(2, 2, 8)

    def run(dtype):
        (style,), _ = find_styles(ws, [(layer, Format(dtype, torch.contiguous_format))], [G.synthesis.b8.torgb])
        return modulate(layer, x.to(dtype), style, None)

    assert relative_error(run(torch.float16), run(torch.float32)) < 0.005


def test_a_rank_that_drifts_by_one_bit_takes_the_masters_state():
    def work(process_group):
        bench = Bench(small_recipe(3), [1, 1, 1], 1, process_group)
        state = bench.run(1)
        assert repair_drift(state, process_group) == []
        if process_group.rank == 2:
            state.d_optimiser.second_moment.view(torch.int64)[7] ^= 1
        return repair_drift(state, process_group), state.d_optimiser.second_moment

    (drifted, masters), _, (_, repaired) = on_ranks(3, work)
    assert drifted == [2] and torch.equal(masters, repaired)


def test_every_tensor_reaches_the_other_ranks_even_of_frozen_layers():
    def work(process_group):
        state = Bench(small_recipe(2, frozen_layers=2), [1, 1], 1, process_group).state
        for name, tensor in state.tensors().items():
            if process_group.rank == 0 and "resample_filter" not in name:  # only rank 0 reads a state or a snapshot
                tensor.fill_(0.25)
        state.copy_from_master(process_group)
        return state.tensors()

    masters, others = on_ranks(2, work)
    torch.testing.assert_close(others, masters, rtol=0, atol=0)


def test_each_gradient_travels_while_the_other_network_works():
    def work(process_group):
        bench, events = Bench(small_recipe(8, pl_weight=0, gamma=0), [4, 4], 4, process_group), []

        def noting(name, function):
            return lambda *arguments: events.append(name) or function(*arguments)

        start_sum, G, D = process_group.start_sum, bench.state.G.synthesis, bench.state.D
        process_group.start_sum = noting("send", lambda tensor: noting("wait", start_sum(tensor)))
        G.draw, D.trunk = noting("G", G.draw), noting("D", D.trunk)
        bench.run(2)
        return " ".join(events)

    assert set(on_ranks(2, work)) == {"G D send D wait G D send G wait D send D wait G D send wait"}


@pytest.mark.parametrize(
    ("resolution", "batch", "micro_batch", "expected"),
    [
        (32, 32, 32, (32, 32, True)),
        (32, 32, 14, (14, 14, False)),
        (1024, 4, 4, (4, 2, False)),
        (1024, 4, 1, (1, 1, False)),
    ],
)
def test_passes_are_shared_or_halved_by_their_size(resolution, batch, micro_batch, expected):
    recipe = small_recipe(batch, channel_base=32768, channel_max=512)
    assert choose_micro_batch_sizes(recipe, ImageShape.square(3, resolution), micro_batch) == MicroBatchSizes(*expected)
