"""Where a run's settings or images have changed, by its manifest."""

import itertools
from contextlib import suppress
from pathlib import PurePath

from dnnlib.lenient_json import Json, as_dict, as_number, as_text
from training.config.changes import describe_changes
from training.rundir.record import plans_from_the_beginning, plans_of


def changes_of(manifest: Json) -> list[Json]:
    """Returns the "kimg" and "text" of each change, and first of the run's branching off. Longer training is none."""
    changes = []
    parent = as_dict(manifest.get("parent"))
    if (kimg := as_number(parent.get("kimg"))) >= 0:
        changes.append({"kimg": kimg, "text": f"Branched from {PurePath(as_text(parent.get('run'))).name}."})
    own = len(plans_of(manifest))
    for before, after in itertools.pairwise(plans_from_the_beginning(manifest)[-own - 1 :]):
        with suppress(LookupError, TypeError, ValueError):  # People edit manifests.
            if (before["recipe"], before["data"]) != (after["recipe"], after["data"]):
                words = [text for name, text in describe_changes(before, after).items() if name != "kimg"]
                if words and (kimg := as_number(after["kimg"])) >= 0:
                    changes.append({"kimg": kimg, "text": as_text(" ".join(words))})
    return changes
