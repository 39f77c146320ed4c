"""What there is: the machine's cards as NVML and CUDA see them, simulated rigs, their links, and the host."""
