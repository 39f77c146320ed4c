"""Makes up what diagnose.py finds, without a network."""

import dataclasses

from PIL import Image

from training.report.diagnosis import Diagnosis
from training.rundir.health import Figures


def grey(level, size=(16, 16)):
    return Image.new("L", size, level)


def diagnosis(**changes):
    """A sound snapshot, with no pictures but those given."""
    figures = Figures(variety=0.97, copies=0, copies_among_reals=0.002, leak=0.01, leak_among_reals=0.02)
    facts = {"network": "run/net.pkl", "data": "faces.zip", "kimg": 20, "features": "pixels", "fakes": 99, "reals": 500}
    empty = dict.fromkeys(("cures", "matches", "leaks", "some_fakes", "some_reals", "history", "notes"), ())
    return dataclasses.replace(Diagnosis(figures=figures, **facts, **empty), **changes)
