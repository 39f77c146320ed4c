"""Reads and writes snapshots: ours, and those of NVIDIA's PyTorch and TensorFlow releases and of rosinality's port.

Reading starts in `reader`, and executes nothing that is in the file:

1. `unpickler`, `torch_files` or `safetensors_files` turns the bytes into the plain data of `stored`.
2. `restore`, `tensorflow` or `rosinality` finds each network's options, and its tensors under our names.
3. `loading` builds the network from those.

`writer` writes a snapshot and `export` the other formats. `sources` finds the file that a flag names, and `transfer`
starts a run from a snapshot's weights.
"""
