import http.server
import shutil
import threading

import pytest
import torch

from dnnlib.errors import InputError
from metrics import weights
from metrics.catalogue import METRICS
from metrics.lpips import load_lpips
from metrics.weights import find_weights, locate
from tests.support.commands import python
from tests.support.weights import INCEPTION, add_vgg16

PRECISION = METRICS["pr50k3"]


@pytest.fixture(autouse=True)
def _no_folder(monkeypatch):
    monkeypatch.delenv("SG2_WEIGHTS_DIR", raising=False)


def test_the_variable_names_the_folder_unless_the_flag_does(tmp_path, monkeypatch):
    first, second, copy = add_vgg16(tmp_path / "a"), add_vgg16(tmp_path / "b", seed=1), add_vgg16(tmp_path / "c")
    monkeypatch.setenv("SG2_WEIGHTS_DIR", str(first))
    assert locate("vgg16", None).files == (first / "vgg16.tv_in1k" / "model.safetensors",)
    assert locate("vgg16", copy).digest == locate("vgg16", None).digest != locate("vgg16", second).digest


def test_a_file_missing_from_the_folder_is_named_with_its_source(tmp_path):
    with pytest.raises(InputError) as caught:
        find_weights(METRICS["fd_dinov2"], tmp_path)
    assert str(caught.value) == (
        f"fd_dinov2: there is no {tmp_path}/dinov2-large/config.json. "
        "Put https://huggingface.co/facebook/dinov2-large/resolve/main/config.json there."
    )


def test_a_damaged_file_is_found_beforehand(tmp_path):
    (tmp_path / INCEPTION).write_bytes(b"cut short")
    with pytest.raises(InputError, match=f"fid50k: inception cannot be loaded from .*{INCEPTION}"):
        find_weights(METRICS["fid50k"], tmp_path)


def test_weights_are_tried_once_and_again_when_they_change(tmp_path, monkeypatch):
    found = find_weights(PRECISION, add_vgg16(tmp_path))
    monkeypatch.setattr(weights, "_LOADING_PROGRAM", "raise SystemExit('tried again')")
    assert find_weights(PRECISION, tmp_path) == found
    add_vgg16(tmp_path, seed=1)
    with pytest.raises(InputError, match="tried again"):
        find_weights(PRECISION, tmp_path)


@pytest.mark.parametrize("name", ["vgg16.tv_in1k/model.safetensors", "lpips/vgg.pth"])
def test_a_truncated_file_is_named(tmp_path, name):
    file = add_vgg16(tmp_path) / name
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(InputError, match=f"LPIPS: .*{name}.*Fetch the weights again"):
        load_lpips(tmp_path)


def test_a_folder_needs_no_linear_weights_for_lpips(tmp_path):
    shutil.rmtree(add_vgg16(tmp_path) / "lpips")
    linear = torch.load(locate("lpips", tmp_path).files[0], map_location="cpu")
    assert [weights.numel() for weights in linear.values()] == [64, 128, 256, 512, 512]  # VGG16's stages


def test_the_hub_is_asked_once_and_its_refusal_says_where_the_file_may_go(tmp_path):
    asked = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(f"{self.command} {self.path}")
            self.send_response(200 if "timm" in self.path else 404)
            for header in (("ETag", '"abc"'), ("X-Repo-Commit", "0" * 40), ("Content-Length", "5")):
                self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(b"vgg16")

    program = """if True:
        import sys
        from metrics.weights import locate
        print(locate("vgg16", None).files[0].read_text(), locate("vgg16", None).files[0].name, "torch" in sys.modules)
        locate("dinov2-small", None)"""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        places = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(tmp_path)}
        try:
            result = python("-c", program, env=places | {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"})
        finally:
            server.shutdown()
    assert result.stdout == "vgg16 model.safetensors False\n"
    assert asked[asked.index("GET /timm/vgg16.tv_in1k/resolve/main/model.safetensors") + 1 :] == [
        "HEAD /facebook/dinov2-small/resolve/main/config.json"
    ]
    assert "Cannot download config.json of facebook/dinov2-small" in result.stderr
    assert "as DIR/dinov2-small/config.json, and give --weights DIR" in result.stderr
