import hashlib
import json
import os

import numpy as np
import pytest
import safetensors
import torch
from hypothesis import given
from hypothesis import strategies as st

from dnnlib.errors import InputError
from tests.support.ranks import CPU, small_recipe
from tests.support.run_files import settings
from training.config.sizes import ImageShape
from training.engine.state import TrainingState, new_networks
from training.rundir import checkpoint
from training.rundir.checkpoint import CHECKSUMS, newest_checkpoint, unchecked_checkpoints, write_checkpoint
from training.rundir.codec import decode, encode
from training.rundir.record import CheckpointDocument

ARRAYS = {"weights": np.arange(9.0), CHECKSUMS: np.array([7], np.uint32)}
DECOY = f'"sha256":"{"1" * 64}"'


def write(folder, step, **more):
    counters = {"step": step, "sign_count": 0, "g_updates": 0, "d_updates": 0}
    document = settings(options={"desc": DECOY}) | {"counters": counters, "progress": {}, **more}
    return write_checkpoint(folder, decode(document, CheckpointDocument), ARRAYS)


def test_the_file_is_plain_safetensors_with_the_checksum_that_the_manual_describes(tmp_path):
    path = write(tmp_path, 12)
    with safetensors.safe_open(path, "numpy") as file:
        assert file.get_tensor("weights").tolist() == list(range(9))
        checksum, document = file.metadata()["sha256"], json.loads(file.metadata()["stylegan2-hetero"])
    assert hashlib.sha256(path.read_bytes().replace(checksum.encode(), b"0" * 64)).hexdigest() == checksum
    assert (document["format"], newest_checkpoint(tmp_path)[0].step) == (1, 12)


@given(place=st.floats(0, 1, exclude_max=True), bit=st.none() | st.integers(0, 7))
def test_any_cut_or_flipped_bit_gives_way_to_the_state_before(tmp_path, place, bit):
    write(tmp_path, 9)
    data = bytearray((path := write(tmp_path, 10)).read_bytes())
    at = int(place * len(data))
    data[at:] = b"" if bit is None else bytes([data[at] ^ 1 << bit]) + data[at + 1 :]
    path.write_bytes(data)
    saved, (warning,) = newest_checkpoint(tmp_path)
    assert saved.step == 9 and f"{path.name} is cut short or damaged" in warning


def test_with_every_state_damaged_it_does_not_start_again_from_nothing(tmp_path):
    write(tmp_path, 1).write_bytes(b"")
    with pytest.raises(InputError, match="Every checkpoint"):
        newest_checkpoint(tmp_path)


def test_a_newer_format_is_refused_and_not_passed_over(tmp_path):
    write(tmp_path, 1)
    write(tmp_path, 2, format=2)
    with pytest.raises(InputError, match="needs a newer"):
        newest_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("damage", "words"),
    [({"counters": {"step": "two"}}, r"counters\.step"), ({"recipe": {"cfg": "auto"}}, "batch")],
)
def test_a_document_that_no_run_wrote_is_refused_by_name_and_left_out_of_lists(tmp_path, monkeypatch, damage, words):
    write(tmp_path, 1)
    monkeypatch.setattr(checkpoint, "encode", lambda document: encode(document) | damage)
    path = write(tmp_path, 2)
    with pytest.raises(InputError, match=f"{path.name} is damaged.*{words}"):
        newest_checkpoint(tmp_path)
    assert [saved.step for saved in unchecked_checkpoints(tmp_path)] == [1]


def test_a_state_is_synced_whole_before_it_gets_its_name_and_the_name_after(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "fsync", lambda file: seen.append((os.fstat(file), list(tmp_path.glob("training-*")))))
    path = write(tmp_path, 1)
    (file, before), (folder, after) = seen
    assert (file.st_size, before, folder.st_ino, after) == (path.stat().st_size, [], tmp_path.stat().st_ino, [path])


def test_every_tensor_that_the_state_holds_is_saved():
    recipe = small_recipe(4, frozen_layers=2)
    state = TrainingState(new_networks(recipe, ImageShape.square(3, 16), 2), recipe, CPU, torch.float32)
    for tensor in state.tensors().values():
        tensor.fill_(7)
    optimisers = state.g_optimiser, state.d_optimiser
    held = [value for owner in (state, *optimisers) for value in vars(owner).values() if hasattr(value, "stride")]
    assert len(held) == 7 and all((tensor == 7).all() for tensor in held) and state.augment_p == 7
