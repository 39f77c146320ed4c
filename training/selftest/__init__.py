"""`train.py --self-test`: checks on a real rig what no test without one can, and writes a report of it."""
