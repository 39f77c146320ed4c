import socket

import pytest
from click.testing import CliRunner

from tools import check_docs


def check(folder, text, name="page.md"):
    (folder / name).write_text(text)
    result = CliRunner().invoke(check_docs.main, [str(folder / name)], catch_exceptions=False)
    return result.exit_code, result.output


def test_a_right_page_passes_and_says_what_ran(tmp_path):
    status, output = check(
        tmp_path,
        "# The `plan`, format 1\n[Here](#the-plan-format-1) is `--batch-gpu`.\n"
        "```sh\nCUDA_VISIBLE_DEVICES=3,4 gpu-planner plan \\\n  --batch-split 19,13 > plan.txt\n"
        "docker run --rm stylegan2-hetero --batch 32\n```\n"
        "```python\nassert 'Tesla P40' in open('plan.txt').read()\n```\n",
    )
    assert (status, output.splitlines()[-1]) == (0, "2 ran, 1 parsed"), output


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("python -m gpu_planner plan --gpus 9, &", "there is no card 9"),
        ("sg2-train --kimg many", "'many' is not a valid"),  # though a --kimg is added after it
        ("docker run stylegan2-hetero sg2-generate --network x.pkl --seed 1", "--seed"),
        ("pip install '.[movies]'", "no extra 'movies'"),
        ("env/bin/frobnicate", "no rule"),
        ("cd nowhere", "No such file"),
    ],
)
def test_a_wrong_command_fails(tmp_path, command, words):
    status, output = check(tmp_path, f"```sh\n{command}\n```\n")
    assert (status, output.splitlines()[-1]) == (1, "1 FAILED")
    assert words in output.partition("  [")[2]


def test_wrong_links_flags_and_messages_are_each_named(tmp_path):
    status, output = check(
        tmp_path,
        "# Top\n[a](gone.md) [b](#bottom) ![c](gone.png) `--batch-size`\n```bash\nls\n```\n\n"
        "| Message |\n|---|\n| `No card is free`, `No card is vacant` |\n",
        name="troubleshooting.md",
    )
    assert (status, output.splitlines()[-1]) == (1, "6 FAILED")
    for words in ("gone.md", "#bottom", "gone.png", "--batch-size", "block of bash", "No card is vacant"):
        assert words in output


def test_a_download_reaches_no_server(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/"
        status, output = check(tmp_path, f"```python\nimport urllib.request as r; r.urlopen('{url}', timeout=2)\n```\n")
        assert status == 1 and "refused" in output
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
