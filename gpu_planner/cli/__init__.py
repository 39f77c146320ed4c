"""The command line, `python -m gpu_planner`, and the tables that it prints."""
