"""The source that every snapshot carries. Stored pickles name this path. Readers are in training/snapshots/."""
