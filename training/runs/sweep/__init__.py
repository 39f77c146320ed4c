"""`python -m training.runs sweep`: a named run for each combination of settings and each seed.

grid       reads --vary and --seeds, and names the runs
runs       checks each run as train.py would, and against what its folder already holds
scheduler  trains the runs side by side, each under a launcher of its own
command    puts those together, and says how the sweep has ended

A sweep keeps no file of its own. The names of the folders are all that ties a command to its earlier runs.
"""
