"""Operations that have a CUDA kernel, a C++ kernel and a plain PyTorch version. `kernels.dispatch` chooses one."""

from torch_utils.kernels import dispatch
from torch_utils.ops import enabling

dispatch.on_first_use.append(enabling.enable_or_warn)
