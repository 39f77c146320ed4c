"""Starting a new run from a snapshot's weights."""

import pickle
import re

import pytest
import torch

import legacy
from dnnlib.errors import InputError
from tests.support import REFERENCE
from tests.support.commands import inputs_for
from tests.support.drawn import RGB, generator
from training.inference.convert import save_as
from training.networks.generator import Generator
from training.snapshots.transfer import starting_networks, stored_augment_p


def transferred(case, flags):
    """The snapshot's networks, the new ones, the layers that start afresh, and the notes."""
    inputs = inputs_for(f"--resume {REFERENCE / case}.pkl --batch 4 --dry-run {flags}")
    with inputs.transfer_snapshot.open("rb") as file:
        old = legacy.load_network_pkl(file)
    new, notes = starting_networks(inputs.recipe, inputs.dataset, inputs.transfer_snapshot)[0], "\n".join(inputs.notes)
    listed = set("".join(re.findall(r"Warning: (.*) will start afresh", notes)).split(", ")) - {""}
    for name, network in vars(new).items():
        theirs = old[name].state_dict()
        for key, tensor in network.state_dict().items():
            is_listed = any(f"{name[0]}.{key}.".startswith(f"{layer}.") for layer in listed)
            if not is_listed and not key.endswith(("fc0.weight", "resample_filter")):
                assert torch.equal(tensor, theirs[key]), key
    return old, new, listed, notes


@pytest.mark.parametrize("cfg", ["auto", "cifar", "paper256", "demo"])
def test_the_architecture_is_the_snapshots_whatever_the_recipe(cfg):
    _, _, fresh, notes = transferred("rgb", f"--resolution 32 --cfg {cfg}")
    assert not fresh and "Warning" not in notes


def test_a_doubled_resolution_starts_only_its_new_blocks_afresh():
    _, _, fresh, notes = transferred("rgb", "--resolution 64")
    assert fresh == {"G.synthesis.b64", "D.b64"} and "D.b32.fromrgb of the snapshot will not be used." in notes
    assert notes.index("fit with --resolution 32.") < notes.index("afresh")


def test_another_number_of_classes_starts_only_the_embeddings_afresh():
    _, _, fresh, notes = transferred("conditional", "--resolution 16 --cond 1")
    assert {layer for layer in fresh if "synthesis" not in layer} == {
        "G.mapping.embed",
        "D.mapping.embed",
        "D.b16.fromrgb",
    }
    assert "--cond 1 and labels of width 5, --data in grey" in notes  # the sample becomes RGB


def test_adding_labels_leaves_the_generators_pictures_as_they_were():
    old, new, fresh, _ = transferred("rgb", "--resolution 32 --cond 1")
    z = torch.randn(3, new.G.z_dim, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(new.G_ema.mapping(z, torch.eye(10)[:3]), old["G_ema"].mapping(z, None))
    assert {layer for layer in fresh if layer != "D.mapping"} == {"G.mapping.embed", "D.b4.out"}


def test_a_flag_overrules_the_snapshot_and_is_named():
    _, _, fresh, notes = transferred("rgb", "--resolution 32 --map-depth 9")
    assert "G.mapping.fc8" in fresh and all(layer.startswith("G.mapping.fc") for layer in fresh)
    assert re.search(r"would fit with --map-depth \d\.", notes)


def test_the_advice_for_widths_that_are_all_capped_works_when_followed():
    G = generator(RGB).init_kwargs
    advice = re.search(r"would fit with (.*)\.", transferred("rgb", "--resolution 32 --cbase 64")[3])[1]
    assert advice.startswith(f"--cbase {G['channel_base']}")
    assert not transferred("rgb", f"--resolution 32 {advice.removesuffix(' or more')}")[2]


@pytest.mark.parametrize(
    ("flags", "shape"), [("--resolution 24x40", (3, 40, 24)), ("--resolution 32 --alpha", (4, 32, 32))]
)
def test_a_square_opaque_snapshot_gives_every_layer_to_another_shape(flags, shape):
    inputs = inputs_for(f"--resume {RGB} --batch 4 --dry-run {flags}")
    new, notes = starting_networks(inputs.recipe, inputs.dataset, inputs.transfer_snapshot)
    assert not [note for note in notes if "Warning" in note]
    old, z = generator(RGB), torch.randn(2, new.G.z_dim, generator=torch.Generator().manual_seed(0))
    images = new.G_ema(z, noise_mode="const")
    assert images.shape[1:] == shape and new.D(images).isfinite().all()
    assert torch.equal(new.G_ema.synthesis.b16.conv1.weight, old.synthesis.b16.conv1.weight)
    if shape[0] == 4:
        torch.testing.assert_close(images[:, :3], old(z, noise_mode="const"))
        assert (images[:, 3] == 1).all()


def narrow_generator(base):
    sizes = {"img_resolution": 32, "img_channels": 3, "channel_base": base, "channel_max": 8, "mapping_layers": 2}
    return Generator(z_dim=8, c_dim=0, w_dim=8, num_fp16_res=0, conv_clamp=None, **sizes)


@pytest.mark.parametrize(
    ("base", "name", "side"), [(256, "a.pkl", 32), (256, "a.pkl", 64), (1024, "a.pkl", 32), (1024, "a.safetensors", 64)]
)
def test_the_base_is_the_one_that_the_snapshot_was_trained_with(tmp_path, base, name, side):
    save_as(tmp_path / name, {"G_ema": narrow_generator(base)})
    inputs = inputs_for(f"--resume {tmp_path / name} --resolution {side} --batch 4 --dry-run")
    assert inputs.recipe.channel_base == base
    assert set(re.findall(r"--cbase \d+ --cmax \d+", "\n".join(inputs.notes))) == {f"--cbase {base} --cmax 8"}


def test_a_base_that_leaves_no_channel_at_the_new_size_gives_way_to_the_usual_one(tmp_path):
    save_as(tmp_path / "a.pkl", {"G_ema": narrow_generator(256)})
    inputs = inputs_for(f"--resume {tmp_path / 'a.pkl'} --resolution 512 --batch 4 --dry-run")
    assert set(inputs.recipe.widths_for(inputs.dataset.shape).values()) == {8}


def test_a_part_that_is_left_out_is_named_in_a_transfer_and_refuses_a_branch(tmp_path):
    (path := tmp_path / "a.pkl").write_bytes(pickle.dumps({"G_ema": narrow_generator(256), "D": torch.nn.Linear(1, 1)}))
    notes = "\n".join(inputs_for(f"--resume {path} --resolution 32 --batch 4 --dry-run").notes)
    assert re.search(r"'D' of .* is left out.*Linear", notes) and "starts afresh" in notes
    with pytest.raises(InputError, match="drop --branch"):
        stored_augment_p(path)
