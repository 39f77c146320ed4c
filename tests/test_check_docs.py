import socket
import subprocess

import pytest
from click.testing import CliRunner

from tools import check_docs, flag_tables
from tools.manual.pages import dangling_references


def check(folder, text, *flags, name="page.md"):
    (folder / name).write_text(text)
    result = CliRunner().invoke(check_docs.main, [*flags, str(folder / name)], catch_exceptions=False)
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


def test_wrong_links_flags_paths_and_messages_are_each_named(tmp_path):
    status, output = check(
        tmp_path,
        "# Top\n[a](gone.md) [b](#bottom) ![c](gone.png) `--batch-size` `training/gone.py`\n```bash\nls\n```\n\n"
        "| Message |\n|---|\n| `No card is free`, `No card is vacant` |\n",
        name="troubleshooting.md",
    )
    assert (status, output.splitlines()[-1]) == (1, "7 FAILED")
    for words in ("gone.md", "#bottom", "gone.png", "--batch-size", "gone.py", "block of bash", "No card is vacant"):
        assert words in output


def test_a_download_reaches_no_server(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/"
        status, output = check(tmp_path, f"```python\nimport urllib.request as r; r.urlopen('{url}', timeout=2)\n```\n")
        assert status == 1 and "refused" in output
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_no_commands_runs_none_and_still_checks_the_links(tmp_path):
    status, output = check(tmp_path, "[a](gone.md)\n```sh\ncd nowhere\n```\n", "--no-commands")
    assert (status, output.splitlines()[-1]) == (1, "1 FAILED")
    assert "gone.md" in output


def test_a_source_file_that_names_a_missing_page_or_heading_is_reported(tmp_path):
    # The folder's name is kept apart, or the real check would take these for references to the real manual.
    docs = "docs"
    (tmp_path / docs / "guides").mkdir(parents=True)
    (tmp_path / docs / "guides/a.md").write_text("# First steps\n")
    (tmp_path / "right.py").write_text(f"# See {docs}/guides/a.md#first-steps, and NVlabs/stylegan3/{docs}/configs.md.")
    (tmp_path / "wrong.toml").write_text(f"# See {docs}/a.md and {docs}/guides/a.md#last-steps.")
    subprocess.run("git init -q && git add .", shell=True, cwd=tmp_path, check=True)
    assert list(dangling_references(tmp_path)) == [
        f"wrong.toml names {docs}/a.md, which does not exist",
        f"wrong.toml names {docs}/guides/a.md#last-steps, which does not exist",
    ]


@pytest.mark.parametrize(
    ("usage", "rule"),
    [
        ("`--seed N`", "Fixed"),
        ("`--freezed N`, `--freezeD`", "May change"),
        (r"`--kernels auto\|on\|off`", "Remembered"),
        ("`--deterministic`, `--no-deterministic`", "Remembered"),
        ("`--wait [SECONDS]`", "Not remembered"),
    ],
)
def test_the_page_of_flags_gives_each_flags_usage_and_rule(usage, rule):
    [row] = [line for line in flag_tables.page().splitlines() if line.startswith(f"| {usage} |")]
    assert row.endswith(f"| {rule} |")


def test_a_page_of_flags_that_lacks_one_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(flag_tables, "PAGE", tmp_path / "flags.md")
    whole = flag_tables.page()
    without_seed = "".join(line for line in whole.splitlines(keepends=True) if not line.startswith("| `--seed "))
    assert "tools.flag_tables" not in check(tmp_path, whole, "--no-commands", name="flags.md")[1]
    assert "tools.flag_tables" in check(tmp_path, without_seed, "--no-commands", name="flags.md")[1]
