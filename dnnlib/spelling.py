"""Spells the commands in messages as this installation's user types them. Needs only the standard library."""

import os
import re
import shlex
import sys
from pathlib import Path

TORCH_INDEX = "https://download.pytorch.org/whl"
# run.py sets this variable. Its user has no `python` that can import the project, and types commands after run.py.
RUN_PY_VARIABLE = "_SG2_RUN_PY"

INSTALLED_NAMES = {
    "train.py": "sg2-train",
    "dataset_tool.py": "sg2-dataset",
    "generate.py": "sg2-generate",
    "style_mixing.py": "sg2-mix",
    "projector.py": "sg2-project",
    "gen_images.py": "sg2-gen-images",
    "gen_video.py": "sg2-gen-video",
    "blend.py": "sg2-blend",
    "directions.py": "sg2-directions",
    "diagnose.py": "sg2-diagnose",
    "calc_metrics.py": "sg2-metrics",
    "legacy.py": "sg2-convert",
    "-m training.runs": "sg2-runs",
    "-m gpu_planner": "gpu-planner",
}
_IN_CHECKOUT = (Path(__file__).parents[1] / "dataset_tool.py").exists()


def as_typed(text: str) -> str:
    """Rewrites the commands in `text` from a checkout's spelling (python train.py) to this user's (sg2-train).

    Pass it none of the user's own words, which it might change.
    """
    scripts = "|".join(map(re.escape, INSTALLED_NAMES))
    if not _IN_CHECKOUT or os.path.basename(sys.argv[0]) in INSTALLED_NAMES.values():
        return re.sub(rf"(?:python )?({scripts})", lambda found: INSTALLED_NAMES[found[1]], text)
    if RUN_PY_VARIABLE in os.environ:
        text = re.sub(rf"(?<!run\.py )(?=python (?:{scripts}))", "python3 run.py ", text)
        return text.replace("run.py python train.py", "run.py train")
    return text


def pip_install(*arguments: str) -> str:
    """Returns a `pip install` command line for the running Python, whose environment need not be active."""
    return shlex.join([sys.executable, "-m", "pip", "install", *arguments])
