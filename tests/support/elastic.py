"""Runs whose cards change in every way that they can."""

import json
import os
import subprocess
import sys

from tests.support import ROOT
from tests.support.commands import (
    SPECK,
    eventually,
    last_digest,
    manifest,
    python,
    statistics,
    train,
    with_faults,
    write_images,
)


def exact_flags(folder):
    """Every phase, with ADA. A step is 0.012 kimg."""
    data = write_images(folder / "images", range(24))
    return (*SPECK, "--data", data, *"--batch 12 --precision fp64 --target 0 --tick 0.096 --snap 1000".split())


def invariant_flags(folder, precision):
    """Every phase, with labels and ADA. A step is 0.011 kimg, and has units of 3, 3, 3 and 2 samples."""
    data = write_images(folder / "images", range(24))
    (data / "dataset.json").write_text(json.dumps({"labels": [[f"{n:03}.png", n % 3] for n in range(24)]}))
    learning = "--batch 11 --mbstd-group 3 --cond 1 --target 0 --ada-kimg 1 --initstrength 0.3 --z-dim 8 --w-dim 8"
    return (*SPECK, "--data", data, *f"{learning} --invariant --precision {precision} --tick 0.022 --snap 1000".split())


def grow_rebalance_and_release(folder, flags, rig=(), env=None, slowness="pace 0.2"):
    """Starts on card 0 of three, while another job has the others. Returns the folder of the run, which has stopped.

    Without a `slowness` the run need not be rebalanced, and all cards are slow, so that it makes only a few steps.
    """
    run = folder / "runs/elastic"
    environment = os.environ | (env or {})
    faults = with_faults(folder, f"1 any {slowness}") if slowness else with_faults(folder) | {"SAMPLE_SECONDS": "0.03"}

    def start(*arguments, **options):
        return subprocess.Popen([sys.executable, *map(str, arguments)], cwd=ROOT, text=True, **options)

    def plans():
        return manifest(run)["plans"] if (run / "manifest.json").exists() else []

    def wait_for(condition):
        assert eventually(lambda: condition() or training.poll() is not None, 300)
        assert training.poll() is None, (folder / "output").read_text()

    def kimg():
        return json.loads((run / "stats.jsonl").read_text().splitlines()[-1])["Progress/kimg"]["mean"]

    holding = ("-m", "gpu_planner", "run", *rig, "--gpus", "1,2", "--", "sh", "-c", "echo held; cat")
    neighbour = start(*holding, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with neighbour, (folder / "output").open("w") as output:
        while neighbour.stdout.readline() not in ("held\n", ""):
            pass
        elastic = (*flags, *rig, "--gpus", "1:3", "--balance", "speed", "--outdir", run.parent, "--name", run.name)
        training = start("train.py", *elastic, env=environment | faults, stdout=output, stderr=output)
        try:
            wait_for(plans)
            neighbour.stdin.close()
            if slowness:
                wait_for(lambda: any("Rank 1 on" in plan["reason"] for plan in plans()))
            else:
                wait_for(lambda: len(plans()) > 1 and kimg() > plans()[-1]["kimg"])
            master = plans()[-1]["plan"]["ranks"][0]["uuid"]
            released = python("-m", "gpu_planner", "release", master, *rig, env=env)
            assert released.returncode == 0 and "Released card" in released.stdout, released.stderr
            wait_for(lambda: any("Released" in plan["reason"] for plan in plans()) and kimg() > plans()[-1]["kimg"])
            training.terminate()
            assert training.wait(60) == 143, (folder / "output").read_text()
        finally:
            training.kill()
            training.wait()

    history = [(plan["reason"].split()[0], plan["plan"]["ranks"]) for plan in plans()]
    moves = [(word, len(ranks)) for word, ranks in history if word != "Rank"]
    assert moves == [("Started.", 1), ("Took", 3), ("Released", 2)], (folder / "output").read_text()
    assert master not in [rank["uuid"] for rank in history[-1][1]] and "Restart" not in (folder / "output").read_text()
    return run


def check_invariance(folder, precision, rig=(), env=None):
    """An --invariant run grows, releases its master, stops and continues, and must give the bits of undisturbed ones.

    Those have one rank, two, and three uneven ones. It needs three cards of one model. Returns the run's folder.
    """
    flags = invariant_flags(folder, precision)
    run = grow_rebalance_and_release(folder, flags, rig, env, slowness=None)
    kimg = round(manifest(run)["snapshots"][-1]["kimg"] + 0.022, 3)
    # The command that continues the run does not repeat --invariant.
    train(run.parent, "--resume", run, "--kimg", kimg, *rig, "--gpus", "2,", env=env)
    assert len({digest for plan in manifest(run)["plans"] for digest in plan["unit_digests"]}) == 1
    assert "Warning" not in (run / "log.txt").read_text()

    def losses(of):
        ticks = {line["Progress/kimg"]["mean"]: line for line in statistics(of)}
        kept = ("Loss/", "Progress/augment")
        return {kimg: {name: line[name] for name in line if name.startswith(kept)} for kimg, line in ticks.items()}

    assert len({tick["Progress/augment"]["mean"] for tick in losses(run).values()}) > 1
    for cards, shares in {"--gpus 1": [11], "--gpus 2": [6, 5], "--batch-split 3,6,2": [3, 6, 2]}.items():
        other = train(folder / "others", *flags, "--kimg", kimg, *rig, *cards.split(), env=env)
        assert [rank["batch"] for rank in manifest(other)["plans"][0]["plan"]["ranks"]] == shares
        assert last_digest(other) == last_digest(run), cards
        assert losses(other) == losses(run), cards
    return run
