"""Files and functions that are refused before training, and those that only look as if they should be."""

import codecs

import pytest

from tests.support.commands import inputs_for
from tests.support.extensions import HINGE
from training import InputError
from training.extension.checks import checked

USUAL = "\ndef real_loss(x): return -x\n"


def opened(path, flags=""):
    return inputs_for(f"--resolution 8 --extend {path} {flags}")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def real_loss(x): return x - x.mean()", "real_loss couples samples"),
        ("def fake_loss(x): return x + 1e-4 * x.detach().max()", "fake_loss couples samples"),
        ("def generator_loss(x): return -x / len(x)", "generator_loss couples samples"),
        ("def generator_loss(x): return x.cumsum(0)", "generator_loss couples samples"),
        ("def generator_loss(x): return x + x.mean() - x.mean().detach()", "generator_loss couples samples"),
        ("def augment(x, c): return (x + x.roll(1, 0)) / 2", "augment couples samples"),
        ("def augment(x, c): return x * c.uniform('all')[0]", "augment couples samples"),
        ("def image_loss(x, c): return (x / x.std()).mean((1, 2, 3)) * min(c.kimg, 1)", "image_loss couples samples"),
        ("def augment(x, c): return x.flip(3) if c.uniform('flip')[0] < 0.01 else x", "augment couples samples"),
        ("def augment(x, c): return x.flip(3) if c.normal('flip')[0] > 0 else x", "augment couples samples"),
        ("def augment(x, c): return x.where(c.uniform('', 1, 1, 1) > 0.01, x.roll(1, 0))", "augment couples samples"),
        ("def augment(x, c): return x + torch.randn_like(x)", "augment draws random values of its own"),
        ("def augment(x, c): return -x if np.random.rand() < 1e-9 else x", "augment draws random values of its own"),
        (
            "w = np.random.default_rng().random()\ndef augment(x, c): return x * w",
            "augment draws random values of its own",
        ),
        ("n = []\ndef real_loss(x): n.append(1); return x * len(n)", "real_loss draws .* or remembers earlier calls"),
        ("def lr_factor(kimg): return np.random.rand()", "lr_factor gives different results"),
        ("def real_loss(x): return x.mean()", r"real_loss returned the shape \[\] for \[2\].* each sample: \[2\]"),
        ("def fake_loss(x): return x[:, None]", r"fake_loss returned the shape \[2, 1\]"),
        ("def image_loss(x, c): return x[:, :1, 0, 0].squeeze()", r"image_loss returned the shape \[\] for \[1, 3"),
        ("def augment(x, c): return x[:, :, ::2]", r"augment returned the shape \[2, 3, 4, 8\]"),
        ("def augment(x, c): pass", "augment returned a NoneType"),
        ("def real_loss(x): return x.log()", "real_loss returned a value or a gradient that is not finite"),
        ("def image_loss(x, c): return x.detach().mean((1, 2, 3))", "image_loss gives no gradient"),
        ("def lr_factor(kimg): return 1 - kimg / 100", r"lr_factor\(249.999\) returned -1.49"),
        ("def lr_factor(kimg): pass", r"lr_factor\(0\) returned None"),
        ("def augment(x, c):\n    x += 1\n    return x", "augment failed at line 3.*in-place"),
        ("def augment(x): return x", "augment failed. TypeError: .* takes 1 positional argument"),
        ("def real_loss(x):\n    return y", "real_loss failed at line 3. NameError: name 'y' is not defined"),
        ("def real_loss(x) return x", r"the file failed. SyntaxError: .*line 2"),
        ("import no_such_library", "the file failed at line 2. ModuleNotFoundError"),
        ("raise SystemExit", "the file failed at line 2. SystemExit"),
        ("def generator_los(x): return x" + USUAL, "no use for 'generator_los'. Did you mean 'generator_loss'"),
        ("def augmentation(x, c): return x" + USUAL, "Did you mean 'augment'"),
        ("fakeLoss = torch.relu" + USUAL, "Did you mean 'fake_loss'"),
        ("from torch import relu as fake_los" + USUAL, "Did you mean 'fake_loss'"),
        ("def fake_los(x): return x\ndef real_loss(x): return fake_los(-x)", "Did you mean 'fake_loss'"),
        ("lr_factor = 0.5", "lr_factor must be a function, and is a float"),
        ("def _real_loss(x): return x", "it defines none of real_loss"),
        ("def dataset(): return []", "dataset returned no images"),
        ("def dataset(): yield 1", "dataset must return a sequence, and returned a generator"),
        ("def dataset(): return np.zeros((9, 8, 8))", "item 0: its pixels are float64, and must be uint8"),
        ("def dataset(): return np.zeros((9, 8, 8), 'u1'), np.zeros(9)", r"its shape is \[9, 8, 8\].*list\(zip"),
        ("def dataset(): return [(np.zeros((8, 8), 'u1'), 'cat')]", "its label is 'cat'"),
        ("x = np.zeros((8, 8), 'u1')\ndef dataset(): return [(x, 0), x]", "has labels for 1 of its 2 images"),
    ],
)
def test_a_mistake_is_refused_by_name(extension, code, message):
    with pytest.raises(InputError, match=f"^--extend .*mine0.py: .*{message}"):
        opened(extension(code))


ONCE_DIFFERENTIABLE = """
class Twice(torch.autograd.Function):
    forward = staticmethod(lambda context, x: 2 * x)
    backward = staticmethod(lambda context, gradient: torch.from_numpy(2 * gradient.detach().numpy()))
def augment(x, c): return Twice.apply(x)
"""


def test_augment_needs_a_second_derivative_only_for_r1(extension):
    with pytest.raises(InputError, match="augment cannot be differentiated twice, as R1 needs unless --gamma is 0"):
        opened(extension(ONCE_DIFFERENTIABLE))
    assert opened(extension(ONCE_DIFFERENTIABLE), "--gamma 0").recipe.extension.names == {"augment"}


@pytest.mark.parametrize(
    "code",
    [
        "def hinge_loss(x): return (1 - x).relu()\ndef real_loss(x): return hinge_loss(x)",
        "def _generator_los(x): return x\nAUGMENT = 0.3" + USUAL,
        "from torch.utils.data import Dataset, TensorDataset\nclass Mine(Dataset): pass" + USUAL,
        "from __future__ import annotations",
        "def image_loss(x, c): return x.mean((1, 2, 3)) if c.kimg > 10 else x.new_zeros(len(x))",
        "def augment(x, c): return torch.where(c.uniform('gate', 1, 1, 1) < c.p, -x, x)",
        "def lr_factor(kimg): return np.where(kimg < 10, kimg / 10, 1.0)",
        "def lr_factor(kimg): return np.float32(1) - kimg / 25000",
        "net = torch.nn.Conv2d(3, 9, 3)\ndef image_loss(x, c): return net(x).mean((1, 2, 3))",
    ],
)
def test_helpers_warm_ups_and_networks_are_accepted(extension, code):
    path = extension(code)
    if "__future__" in code:
        path.write_text(f"{code}\nimport dataclasses\n@dataclasses.dataclass\nclass Weights: real: float{USUAL}")
    assert len(opened(path).recipe.extension.names) == 1


def test_nothing_beside_the_file_is_executed_when_a_library_looks_for_an_optional_package(extension, tmp_path):
    (tmp_path / "an_optional_package.py").write_text("raise SystemExit('executed')")
    code = "import contextlib\nwith contextlib.suppress(ImportError): import an_optional_package" + USUAL
    assert opened(extension(code)).recipe.extension.names == {"real_loss"}


def test_a_warm_up_is_not_asked_about_the_time_before_the_run_after_the_batch_has_been_raised(extension):
    inputs = opened(extension("def lr_factor(kimg): return min(1, kimg / 10)"), "--batch 4")
    raised = inputs.recipe.with_batch(8, step=100)
    assert raised.kimg_at(0) < 0 and checked(raised, inputs.dataset, double=False) == raised


def test_a_file_from_windows_is_read_and_one_in_utf_16_is_refused_with_the_cure(tmp_path):
    (path := tmp_path / "a.py").write_bytes(codecs.BOM_UTF8 + HINGE.read_bytes().replace(b"\n", b"\r\n"))
    assert len(opened(path).recipe.extension.names) == 3
    path.write_text(HINGE.read_text(), encoding="utf-16")
    with pytest.raises(InputError, match="saved as UTF-8"):
        opened(path)


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"--extend .*none.py: cannot read the file: No such file"):
        opened(tmp_path / "none.py")


def test_a_script_that_trains_with_itself_must_not_do_so_when_imported(extension):
    path = extension(
        f"import training{USUAL}training.train(extend=__file__, in_process=True, outdir=__file__ + '-runs')"
    )
    with pytest.raises(InputError, match="starts training when it is imported"):
        opened(path)


def test_a_file_may_not_use_a_card_before_the_run_has_chosen_one(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: True)
    with pytest.raises(InputError, match="it uses a card before"):
        opened(HINGE)
