"""The subscribers to a run's events: the terminal and text files, the report, TensorBoard, and Weights & Biases."""
