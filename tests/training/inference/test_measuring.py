"""calc_metrics.py with other seeds, and with another model's pictures."""

import json
import shutil

import numpy as np
import pytest
import torch

from metrics.catalogue import METRICS
from tests.support import run_files as files
from tests.support.commands import assert_refused, python, write_images
from tests.support.datasets import photo, save, save_pictures
from tests.support.drawn import RGB
from tests.support.weights import add_vgg16
from training.data.contents import read_contents
from training.data.dataset import open_dataset
from training.inference.measuring import Measurement, _reals_by_metric
from training.networks.numerics import Numerics
from training.scoring.sampling import FakeImages
from training.snapshots.reader import read_snapshot


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("measuring")
    add_vgg16(folder / "weights")
    for number in range(12):
        save(photo(number), folder / f"reals/{number}.png")
    write_images(folder / "grey", range(25))
    save(photo(0, (16, 16)), write_images(folder / "mixed", range(12)) / "large.png")
    (write_images(folder / "broken", range(12)) / "003.png").write_bytes(b"")
    return folder


def calc_metrics(folder, command):
    return python("calc_metrics.py", "--weights", folder / "weights", *command.format(folder).split())


def printed(result):
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_repeats_add_to_the_seeds_that_a_run_has_and_their_spread_is_of_all(folder, tmp_path):
    (tmp_path / "training_options.json").write_text("{}")
    shutil.copy(RGB, tmp_path / "network-snapshot-000004.pkl")
    earlier = {"results": {"ppl2_wend_quick10": 3.0}, "snapshot_pkl": "network-snapshot-000004.pkl", "kimg": 4}
    (tmp_path / "metric-ppl2_wend_quick10.jsonl").write_text(json.dumps(earlier) + "\n")
    command = f"--network {tmp_path} --metrics ppl2_wend_quick10 --repeats 3"
    *lines, spread = printed(calc_metrics(folder, command))
    values = [line["results"]["ppl2_wend_quick10"] for line in (earlier, *lines)]
    assert [line["seed"] for line in lines] == [1, 2] and len(set(values)) == 3 and spread["seeds"] == [0, 1, 2]
    assert spread["mean"] == {"ppl2_wend_quick10": pytest.approx(np.mean(values))}
    assert spread["std"] == {"ppl2_wend_quick10": pytest.approx(np.std(values, ddof=1))}
    assert printed(calc_metrics(folder, command)) == [spread]


def test_a_copy_of_a_runs_dataset_counts_as_its_own_and_other_images_do_not(folder, tmp_path):
    run = tmp_path / "run"
    files.write_run(run)
    record = json.loads((run / "manifest.json").read_text())
    record["dataset"]["digest"] = read_contents(open_dataset(folder / "grey")).digest
    files.write_json(run / "manifest.json", record)

    def recorded_data(data):
        asked = Measurement(run / "a.pkl", "snapshot", [METRICS["fid50k_full"]], range(1), data, None, None)
        (reals,) = _reals_by_metric(asked, {"path": "/elsewhere/grey"}).values()
        return reals.data

    assert recorded_data(folder / "grey") is None and recorded_data(folder / "reals") == str(folder / "reals")


def test_pictures_are_scored_on_several_cards_and_what_is_done_to_them_is_said(folder):
    command = "--images {0}/grey --data {0}/reals --metrics pr_quick12 --repeats 2 --mirror 1 --rig p40,p100"
    result = calc_metrics(folder, command)
    first, second, spread = printed(result)
    assert (first["seed"], second["seed"], first["num_gpus"], first["snapshot_pkl"]) == (0, 1, 2, None)
    assert first["images"] == spread["images"] == f"{folder}/grey" and first["data"] == f"{folder}/reals"
    for words in ("resized to 8x8", "are grey, and the reals RGB", "--mirror has no effect"):
        assert words in result.stderr


@pytest.mark.thorough
def test_a_generators_saved_pictures_get_its_score(folder, tmp_path):
    with RGB.open("rb") as file, torch.no_grad():
        snapshot = read_snapshot(file, "")
        run_seed = (snapshot["training_set_kwargs"] or {}).get("random_seed", 0)
        pixels = FakeImages(snapshot["G_ema"], None, Numerics(), run_seed).pixels(range(80)).numpy()
    pictures, reals = save_pictures(tmp_path / "pictures", pixels[:40]), save_pictures(tmp_path / "reals", pixels[40:])
    flags = f"--data {reals} --metrics pr_quick40"
    (drawn,), (saved,) = (
        printed(calc_metrics(folder, f"{source} {flags}")) for source in (f"--network {RGB}", f"--images {pictures}")
    )
    assert saved["results"] == drawn["results"] and 0.5 < min(saved["results"].values()) < 1


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("--metrics pr50k3", "--images instead"),
        ("--images {0}/grey --network a.pkl", "not both"),
        ("--images {0}/grey --metrics pr_quick10", "--images needs --data"),
        ("--images {0}/grey --metrics pr50k3,ppl2_wend", "ppl2_wend is a path length"),
        ("--images {0}/absent", "--images {0}/absent: there is no such file"),
        ("--images {0}/grey", "has 25 pictures, and fid50k_full needs 50,000. --num-images 25 would fit"),
        ("--images {0}/grey --num-images 20 --repeats 2", "needs 40, 20 of its own for each seed from 0 to 1"),
        ("--images {0}/grey --num-images 10 --seed 2", "needs 30"),
        ("--images {0}/mixed", "large.png is 16x16"),
        ("--images {0}/broken --num-images 10", "003.png"),
        ("--network a.pkl --seed 4294967295 --repeats 2", "passes the last seed"),
    ],
)
def test_what_cannot_be_scored_is_refused(folder, command, words):
    assert_refused(calc_metrics(folder, command), words.format(folder))
