"""Every reader and writer of snapshots: ours, NVIDIA's, TensorFlow's and rosinality's; transfer; and exports."""
