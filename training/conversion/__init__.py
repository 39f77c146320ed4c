"""The work of dataset_tool.py: sources, the shaping of their images, and the dataset that is written."""
