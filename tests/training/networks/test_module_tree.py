"""The networks as other programs' tools use them: hooked, called in parts, rebuilt, traced and transformed."""

import copy
import pickle
import types
from unittest import mock

import numpy as np
import pytest
import torch

from tests.support import REFERENCE, ROOT
from tests.support.executing_reader import subclass
from training.networks.generator import Synthesis
from training.snapshots import writer
from training.snapshots.reader import load_file


@pytest.fixture(params=["legacy", "pickle"])
def snapshot(request):
    path = REFERENCE / "clamped.pkl"
    return load_file(path) if request.param == "legacy" else pickle.loads(path.read_bytes())


@pytest.fixture
def G():
    return load_file(REFERENCE / "clamped.pkl")["G_ema"]


def draw(G, batch=2):
    return G(torch.randn(batch, G.z_dim, generator=torch.Generator().manual_seed(0)), None, noise_mode="const")


def test_a_hook_on_each_module_sees_the_recorded_result_once_and_in_order(snapshot):
    expected, seen = dict(np.load(REFERENCE / "module-tree.npz")), []
    for root, network in (("G", snapshot["G_ema"]), ("D", snapshot["D"])):
        for path, module in network.named_modules(prefix=root):

            def note(_, __, result, path=path):
                parts = (
                    [(f"{path}:{n}", one) for n, one in enumerate(result)]
                    if isinstance(result, tuple)
                    else [(path, result)]
                )
                seen.extend((name, one) for name, one in parts if one is not None)

            module.register_forward_hook(note)
    snapshot["G_ema"](torch.from_numpy(expected.pop("z")), None, noise_mode="const")
    snapshot["D"](torch.from_numpy(expected.pop("real")), None)
    assert [name for name, _ in seen] == list(expected)
    for name, result in seen:
        np.testing.assert_allclose(result, expected[name], rtol=0, atol=1e-4 * np.abs(expected[name]).max())


def zero_styles(layer):
    layer.affine.register_forward_hook(lambda _, __, styles: styles * torch.arange(styles.shape[1]))


EDITS = {
    "hook": zero_styles,
    "pre-hook": lambda layer: layer.register_forward_pre_hook(lambda _, inputs: (inputs[0].flip(3), inputs[1])),
    "method": lambda layer: setattr(layer, "forward", types.MethodType(lambda self, x, w, **_: x, layer)),
    "module": lambda layer: setattr(layer, "affine", torch.nn.Sequential(layer.affine, torch.nn.Tanh())),
    "attribute": lambda layer: setattr(layer, "use_noise", False),
    "gain": lambda layer: setattr(layer, "act_gain", 1.0),
    "tensor": lambda layer: layer.weight.mul_(-1),
    "noise of each sample": lambda layer: setattr(layer, "noise_const", torch.randn(2, 1, 8, 8)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_takes_effect_and_survives_a_copy(G, edit):
    before = draw(G)
    EDITS[edit](G.synthesis.b8.conv1)
    assert (draw(G) - before).abs().max() > 0.01
    torch.testing.assert_close(draw(copy.deepcopy(G)), draw(G))


def test_the_kernels_run_until_a_tool_looks_and_again_afterwards(G):
    with mock.patch.object(Synthesis, "draw", autospec=True, side_effect=Synthesis.draw) as kernels:
        before = draw(G)
        with G.synthesis.b8.register_forward_hook(lambda *_: None):
            torch.testing.assert_close(draw(G), before, rtol=0, atol=1e-5)
        draw(copy.deepcopy(G))
        G.synthesis.b8.resample_filter.mul_(2)
        assert (draw(G) - before).abs().max() > 0.01
    assert kernels.call_count == 2


def test_blocks_are_called_alone_and_every_module_is_rebuilt_from_its_arguments(snapshot):
    G = snapshot["G_ema"]
    ws, x, image, first = G.mapping(torch.ones(1, G.z_dim), None), None, None, 0
    for side in G.synthesis.block_resolutions:
        block = getattr(G.synthesis, f"b{side}")
        x, image = block(x, image, ws.narrow(1, first, block.num_conv + block.num_torgb), noise_mode="none")
        first += block.num_conv
    torch.testing.assert_close(image, G.synthesis(ws, noise_mode="none"), rtol=0, atol=1e-5)
    for module in (*G.modules(), *snapshot["D"].modules()):
        type(module)(*module.init_args, **module.init_kwargs).load_state_dict(module.state_dict())


def test_options_are_changed_as_attributes_here_and_in_a_reader_that_executes_the_source(G):
    """As the legacy.py of NVlabs/stylegan3 does for --force-fp16."""
    twin = writer.portable_twin(G)
    executed = object.__new__(subclass(writer._PORTABLE_SOURCE, "Generator"))
    executed.__setstate__(pickle.loads(pickle.dumps({**vars(twin), "_modules": {}})))
    for network in (G, executed):
        options = network.init_kwargs
        options.get("synthesis_kwargs", options).conv_clamp = 256
        assert options != network.init_kwargs and type(network)(**options).synthesis.b8.conv0.conv_clamp == 256


class Drawing(torch.nn.Module):
    def __init__(self, G):
        super().__init__()
        self.G = G

    def forward(self, z):
        return self.G(z, None, 0.7, noise_mode="const")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("way", ["trace", "vmap", "export", "compile"])
def test_torch_can_transform_the_generator(G, way):
    model, z = Drawing(G), torch.randn(3, G.z_dim)
    transformed = {
        "trace": lambda: torch.jit.trace(model, z[:2]),
        "vmap": lambda: torch.func.vmap(lambda one: model(one[None])[0]),
        "export": lambda: torch.export.export(model, (z[:2],), dynamic_shapes=[{0: torch.export.Dim("n")}]).module(),
        "compile": lambda: torch.compile(model, backend="eager", fullgraph=True),
    }[way]()
    torch.testing.assert_close(transformed(z), model(z), rtol=0, atol=1e-4)


def test_torch_func_gives_autograds_derivatives(G):
    z, along = torch.randn(2, 1, G.z_dim)
    (expected,) = torch.autograd.grad(Drawing(G)(z.requires_grad_()).sum(), z)
    torch.testing.assert_close(torch.func.grad(lambda z: Drawing(G)(z).sum())(z), expected, rtol=1e-3, atol=1e-3)
    _, slope = torch.func.jvp(lambda z: Drawing(G)(z).sum(), (z.detach(),), (along,))
    torch.testing.assert_close(slope, (expected * along).sum(), rtol=1e-3, atol=1e-3)


def test_networks_that_the_first_release_pickled_plainly_still_open(G):
    path = ROOT / "tests/fixtures/networks-pickled-by-format-1.pkl"
    for found in (pickle.loads(path.read_bytes()), load_file(path)):
        torch.testing.assert_close(draw(found["G_ema"]), draw(G), rtol=0, atol=0)
        assert found["D"](draw(G)).shape == (2, 1)
