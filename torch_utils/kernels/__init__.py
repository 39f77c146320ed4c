"""The C++ and CUDA sources of the ops, and how they are built, loaded and called."""
