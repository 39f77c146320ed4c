"""The fake is as strict as it says. Without that, the other tests here would pass whatever the project did."""

import pytest

from tests.support.commands import python

pytestmark = pytest.mark.fake_cuda


def printed(rig, script, *arguments):
    result = python("-c", f"import sys, torch\n{script}", *arguments, env=rig.environment)
    return result.stdout.splitlines(), result.stderr


@pytest.mark.every_build
def test_values_are_real_new_memory_is_poisoned_and_a_card_can_be_full(rig):
    script = """
from tests.support.fake_cuda.preloaded import ledger
x = torch.arange(6.0, device="cuda").view(2, 3)
print((x @ x.T).tolist())
del x
print(torch.empty(6, device="cuda").isnan().all().item())  # in the block that x has left
before = ledger.counts()
torch.ones(3).cuda().sum().item()
print({name: count - before[name] for name, count in ledger.counts().items() if "launches" not in name})
try:
    torch.empty(25 * 2**30, dtype=torch.uint8, device="cuda")
except torch.OutOfMemoryError as error:
    print(str(error)[:47])
"""
    lines, errors = printed(rig(), script)
    assert lines == [
        "[[5.0, 14.0], [14.0, 50.0]]",
        "True",
        "{'waits': 2, 'pinned_uploads': 0, 'pageable_uploads': 1, 'mallocs': 0, 'collectives': 0}",
        "CUDA out of memory. Tried to allocate 25.00 GiB",
    ], errors


@pytest.mark.every_build
def test_host_memory_is_refused_by_nccl_and_ends_the_context_in_a_kernel(rig):
    script = """
import ctypes
from tests.support.fake_cuda.preloaded import library
from torch_utils.ops.adam import adam_update
from torch_utils.kernels.cuda import CudaBackend
from torch_utils.kernels.dispatch import using
on_card, on_host, communicator = torch.ones(8, device="cuda"), torch.ones(8), ctypes.c_void_p()

class Id(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char * 128)]

library.ncclCommInitRank(ctypes.byref(communicator), 1, Id(b"alone"), 0)
for tensor in (on_card, on_host):
    address = ctypes.c_void_p(tensor.data_ptr())
    print(library.ncclAllReduce(address, address, ctypes.c_size_t(8), 7, 0, communicator))
with using(CudaBackend.on(on_card.device), on_card.device):
    for moment in (on_card.clone(), on_host):
        adam_update(on_card, on_card.clone(), moment, 0.5, 0.9, 1, None)
        torch.cuda.synchronize()
        print("ran")
"""
    lines, errors = printed(rig(), script)
    assert lines == ["0", "4", "ran"] and "illegal memory access" in errors, errors


@pytest.mark.every_build
def test_one_block_that_would_endanger_the_host_is_never_touched(rig):
    lines, errors = printed(rig(), "torch.empty(7 * 2**30, dtype=torch.uint8, device='cuda'); print('made')")
    assert not lines and "would endanger the host" in errors
