"""Failures that are told to the user in one message, without a traceback."""

import sys

# Torch says this after any failure of a cuDNN convolution, whether or not memory ran out.
NO_ENGINE = "unable to find an engine"
_OUT_OF_MEMORY_SIGNS = (
    "OutOfMemory",
    "out of memory",
    "CUDA_ERROR_OUT_OF_MEMORY",
    "ALLOC_FAILED",
    "ALLOCATION_FAILED",
    "can't allocate memory",
)


class ReportedError(Exception):
    """A failure whose message says all that the user needs."""

    exit_status = 1
    # This is true if trying again later can help.
    transient = False


class InputError(ReportedError, ValueError):
    """A wrong flag, file or setting."""

    exit_status = 2


class NoCardError(ReportedError):
    """The request is valid, but no card can serve it now."""

    # This is EX_TEMPFAIL, the conventional status for "try again later".
    exit_status = 75
    transient = True


class RunError(ReportedError):
    """The run as a whole cannot go on. No card is to blame, and a restart would not help."""


class KernelFault(ReportedError):
    """One of the project's kernels has ended the CUDA context, so only a new process can use the card."""


def first_line(error: BaseException) -> str:
    """Returns the first line of the error's message, or the name of its class if it has no message."""
    return str(error).strip().partition("\n")[0].rstrip(".: ") or type(error).__name__


def ran_out_of_memory(error: BaseException) -> bool:
    """Says whether `error` means that memory ran out.

    Torch's CUDA allocator has an error class for that. CUDA, cuBLAS, cuDNN and the CPU allocator say so only in words.
    """
    text = f"{type(error).__name__} {error}"
    if NO_ENGINE in text:
        return _card_is_short_of_memory()
    return isinstance(error, MemoryError) or any(sign in text for sign in _OUT_OF_MEMORY_SIGNS)


def _card_is_short_of_memory() -> bool:
    """Says whether torch's allocator has refused a block, or too little is free for cuDNN's workspaces."""
    # This package must not import torch, but torch is loaded already if it has raised an error.
    cuda = sys.modules["torch"].cuda
    if not cuda.is_initialized():
        return False
    try:
        free, total = cuda.mem_get_info()
    except RuntimeError:
        # A fault has ended the CUDA context, so memory was not the cause.
        return False
    # cuDNN's workspaces may take up to an eighth of the card.
    return cuda.memory_stats().get("num_ooms", 0) > 0 or free < total // 8
