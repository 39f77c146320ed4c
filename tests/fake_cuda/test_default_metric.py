"""A run with --data on a card is scored with no flag and no package besides the project's own requirements."""

import functools
import http.server
import json
import threading
import uuid

import pytest

from tests.support.commands import MINIMAL, python
from tests.support.weights import INCEPTION, add_inception
from training.data.dataset import SAMPLE
from training.snapshots.sources import snapshot_file

pytestmark = pytest.mark.fake_cuda

# This is train.py, except that the weights come from the test's server, and that ten fakes stand for 50,000.
_TRAIN = """
import dataclasses, sys
from metrics import catalogue, weights
weights._INCEPTION_URL = sys.argv.pop(1)
catalogue.METRICS["fid50k_full"] = dataclasses.replace(catalogue.METRICS["fid50k_full"], num_fakes=10, max_reals=10)
from training.commands.train import main
main()
"""


@pytest.fixture
def release(tmp_path):
    """Serves an empty folder, and yields it with the URL that Inception's weights would have there."""
    folder = tmp_path / "served" / uuid.uuid4().hex  # so that the cache has no download from this URL
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield folder, f"http://127.0.0.1:{server.server_port}/{folder.name}/{INCEPTION}"
        server.shutdown()


def test_the_default_metric_lacks_nothing_but_its_download(rig, release, tmp_path, monkeypatch):
    (served, url), run, machine = release, tmp_path / "run", rig()
    monkeypatch.delenv("SG2_WEIGHTS_DIR", raising=False)
    flags = (*MINIMAL, "--data", SAMPLE, "--batch", "4", "--gpus", "1", "--outdir", tmp_path, "--name", run.name)
    flags += ("--kernels", "off", "--graphs", "0", "--precision", "fp32")  # Other tests have those, which take time.

    def train_until(kimg):
        result = python("-c", _TRAIN, url, *flags, "--kimg", kimg, env=machine.environment)
        output = result.stdout + result.stderr
        assert result.returncode == 0 and "Warning" not in output, output
        return output

    assert f"No metrics: fid50k_full: Cannot download {url}" in train_until(0.004)
    add_inception(served)
    assert "Metrics: fid50k_full" in train_until(0.008)

    assert any(ledger.contexts for ledger in machine.ledgers())
    # The continued run also makes up for the score that the first could not give.
    lines = map(json.loads, (run / "metric-fid50k_full.jsonl").read_text().splitlines())
    scores = {line["kimg"]: (line["results"]["fid50k_full"], line["snapshot_pkl"]) for line in lines}
    assert list(scores) == [0.004, 0.008]
    lowest, name = min(scores.values())
    assert lowest > 0 and snapshot_file("--network", f"{run}@best") == run / name
