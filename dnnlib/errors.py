"""Failures that are told to the user in one message, without a traceback."""

_OUT_OF_MEMORY_SIGNS = (
    "OutOfMemory",
    "out of memory",
    "ALLOC_FAILED",
    "ALLOCATION_FAILED",
    "can't allocate memory",
    "unable to find an engine",  # torch's words when no plan of cuDNN's gets its workspace
)


class ReportedError(Exception):
    """A failure whose message says all that the user needs."""

    exit_status = 1
    transient = False  # whether trying again later can help


class InputError(ReportedError, ValueError):
    """A wrong flag, file or setting."""

    exit_status = 2


class NoCardError(ReportedError):
    """The request is sound, but no card can serve it now."""

    exit_status = 75  # EX_TEMPFAIL
    transient = True


def ran_out_of_memory(error: BaseException) -> bool:
    """Torch's allocator has an error of its own. CUDA, cuBLAS, cuDNN and the CPU's say so only in words."""
    text = f"{type(error).__name__} {error}"
    return isinstance(error, MemoryError) or any(sign in text for sign in _OUT_OF_MEMORY_SIGNS)
