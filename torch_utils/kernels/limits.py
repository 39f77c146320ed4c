"""The kernels' size limit. It is kept apart from them, so that a plan can be made without importing torch."""

# The kernels index in 32 bits: 64-bit division is a slow subroutine on a GPU.
MAX_ELEMENTS = 2**31 - 1
