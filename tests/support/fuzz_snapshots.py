"""Feeds the reader damaged and hostile snapshots: python -m tests.support.fuzz_snapshots ROUNDS SEED

The process caps its own memory and processor time. It prints how often each answer came, as JSON, and fails on anything
but a short refusal or networks that run.
"""

import collections
import io
import json
import pickle
import pickletools
import random
import re
import resource
import sys
import zipfile

import psutil
import torch

import legacy
from dnnlib.errors import InputError
from tests.support import REFERENCE
from torch_utils.kernels.dispatch import disable_kernels
from training.config.sizes import ImageShape

SPARE_BYTES = 300 << 20
FILES = (
    "conditional.pkl",
    "clamped.pkl",
    "tf-ada-conditional.pkl",
    "tf-wide.pkl",
    "rosinality.pt",
    "rosinality-old.pt",
)
ODD_VALUES = [None, True, -1, 0, 3, 2**31, 10**40, 1e308, float("nan"), "", "x" * 300, b"\0", (), [], {}, {"a": {}}]


def pushing(value):
    return pickletools.optimize(pickle.dumps(value, 3))[2:-1]


def hostile():
    """Small files that ask a reader for gigabytes, hours or its whole stack."""
    doubling = b"K\1\x85q\0" + b"h\0\x86q\0" * 200
    parts = pickletools.genops(pickle.dumps(torch.zeros(1 << 18)))
    storage = pushing(tuple(part for _, part, _ in parts if isinstance(part, bytes)))
    bodies = [
        b"Nr\xff\xff\xff\x7f",  # a memo of two thousand million places
        b"\x8e" + (1 << 40).to_bytes(8, "little"),
        b"\x95" + (1 << 40).to_bytes(8, "little"),
        b"}N" + b"\x85" * 200_000 + b"Ns",  # hashing this key recurses
        b"}" + doubling + b"Ns",  # and this one has 2^200 leaves
        b"cbuiltins\nset\n" + doubling + b"\x85\x85R",
        b"cnumpy\ndtype\n" + doubling + b"\x85Rcnumpy.core.multiarray\nscalar\nh\0h\0\x86R",
        b"ctorch.storage\n_load_from_bytes\nq\xfe" + storage + b"q\xff" + b"h\xfeh\xffR" * 5000,
        b"cbuiltins\nset\nq\xfe" + pushing((list(range(20_000)),)) + b"q\xff" + b"h\xfeh\xffR" * 50_000,
    ]
    return [b"\x80\4" + body + b"." for body in bodies]


def damaged(data, places, source):
    """`places` has each instruction's name, start and end."""
    name, start, end = source.choice(places)
    kind = source.randrange(6)
    if kind == 0:
        return data[: source.randrange(len(data))]
    if kind == 1:
        at = source.randrange(start, min(end, start + 300))  # a tensor's header, rather than its values
        return data[:at] + source.randbytes(1) + data[at + 1 :]
    if kind == 2:
        _, first, last = source.choice(places)
        return data[:start] + data[first:last] + data[source.choice([start, end]) :]
    # The rest leave a sound pickle, and so reach the networks.
    while not re.match(".*UNICODE|.*GET" if kind == 3 else "BININT|BINFLOAT|NONE|NEWTRUE|NEWFALSE", name):
        name, start, end = source.choice(places)
    return data[:start] + pushing(source.choice(ODD_VALUES)) + data[end:]


def instructions(data):
    """Of the pickles at the beginning of `data`. torch.save's older format has five, and then the values."""
    stream, steps = io.BytesIO(data), []
    while len([name for name, _ in steps if name == "STOP"]) < 5 and stream.tell() < len(data):
        steps += [(opcode.name, start) for opcode, _, start in pickletools.genops(stream)]
    return [(*step, following[1]) for step, following in zip(steps, [*steps[1:], ("", stream.tell())], strict=True)]


def damaged_copies(data, count, source):
    if not data.startswith(b"PK"):
        places = instructions(data)
        yield from (damaged(data, places, source) for _ in range(count))
        return
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    pickled = next(name for name in members if name.endswith("data.pkl"))
    for changed in damaged_copies(members[pickled], count, source):
        kind, other = source.randrange(8), source.choice(list(members))
        change = {pickled: changed} if kind > 1 else {other: members[other][:-1]} if kind else {}
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            for name, content in (members | change).items():
                archive.writestr(name, content)
        packed = bytearray(file.getvalue())
        if not change:  # the zip's own index, at its end
            packed[-source.randrange(1, 5000)] = source.randrange(256)
        yield bytes(packed)


def answer(data):
    try:
        snapshot = legacy.load_network_pkl(io.BytesIO(data))
    except InputError as error:
        assert re.fullmatch(r"(?s)Cannot read the snapshot: .{10,2000}\.", str(error)) and "memory" not in str(error)
        return " ".join(str(error).split()[4:7]).rstrip(",.:")
    for G in filter(None, [snapshot.get("G"), snapshot.get("G_ema")]):
        assert G(torch.ones(1, G.z_dim), torch.ones(1, G.c_dim)).shape[1:] == G.image_shape
    if D := snapshot.get("D"):
        shape = ImageShape.of_network(D.img_channels, D.img_resolution, D.init_res)
        D(torch.ones(2, *shape), torch.ones(2, D.c_dim))
    return "opened"


def main(rounds, seed):
    disable_kernels(torch.device("cpu"))
    files = [(REFERENCE / name).read_bytes() for name in FILES]
    assert [answer(data) for data in files] == ["opened"] * len(FILES)
    process = psutil.Process()
    resource.setrlimit(resource.RLIMIT_AS, (process.memory_info().vms + SPARE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (round(sum(process.cpu_times()[:2])) + 30 + rounds // 2,) * 2)

    assert "opened" not in map(answer, hostile())
    source, answers = random.Random(seed), collections.Counter()
    for data in files:
        answers.update(map(answer, damaged_copies(data, rounds // len(files), source)))
    print(json.dumps(answers))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
