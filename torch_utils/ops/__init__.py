"""Operations with a CUDA kernel, a C++ kernel and a plain PyTorch version. `dispatch` chooses among them."""
