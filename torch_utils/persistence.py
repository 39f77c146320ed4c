"""The function that snapshots name, so that plain `pickle.load` opens them. Its module and its name must not change.

Snapshots are read and written in training/snapshots/.
"""

from typing import Any


def _reconstruct_persistent_obj(record: dict[str, Any]) -> Any:
    """Rebuilds one module. A snapshot calls this for each of its modules, children first."""
    # This is the only import that runs against the layers of the packages, so it waits until it is needed.
    from training.snapshots.restore import from_record

    return from_record(record)
