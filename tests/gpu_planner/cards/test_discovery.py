"""The real NVML binding and driver calls, against fake libraries that number the cards differently."""

import json
from dataclasses import replace

import pytest

from tests.support.commands import assert_refused, python
from tests.support.fake_cuda.machine import FakeCard, fake_uuid, machine

P100, P40 = FakeCard(fastest_first=1), FakeCard("Tesla P40", 24576, (6, 1), fastest_first=0)
# CUDA lists the P40 first.
BOX = [P100] * 5 + [P40] + [P100] * 2


def planner(command, cards=BOX, **settings):
    return python("-m", "gpu_planner", *command.split(), env=machine(cards, **settings))


def document(command, cards=BOX, **settings):
    result = planner(f"{command} --json", cards, **settings)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_the_list_shows_both_numberings():
    cards = document("list")["cards"]
    assert [(card["index"], card["cuda_index"]) for card in cards] == list(enumerate([1, 2, 3, 4, 5, 0, 6, 7]))
    assert planner("list").stdout.splitlines()[8].split()[:4] == ["5", "0", "Tesla", "P40"]


@pytest.mark.parametrize(
    ("settings", "indices", "warned"),
    [
        ({}, [5, 0, 1, 2, 3, 4, 6, 7], False),
        ({"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, [5, 4, 6, 7], True),
        ({"CUDA_VISIBLE_DEVICES": "2, 4,5"}, [5, 2, 4], True),
        ({"CUDA_VISIBLE_DEVICES": "6,7,-1,5"}, [6, 7], False),
        ({"CUDA_VISIBLE_DEVICES": f"{fake_uuid(1)},{fake_uuid(5)[:8]}"}, [5, 1], False),
        ({"CUDA_VISIBLE_DEVICES": "0,1", "CUDA_DEVICE_ORDER": "FASTEST_FIRST"}, [5, 0], False),
        ({"CUDA_VISIBLE_DEVICES": "0,1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, [0, 1], False),
    ],
)
def test_cuda_visible_devices_picks_the_intended_cards(settings, indices, warned):
    plan = document("plan", **settings)
    assert [(rank["index"], rank["uuid"]) for rank in plan["ranks"]] == [(index, fake_uuid(index)) for index in indices]
    assert not plan["simulated"] and any("Other CUDA programs" in note for note in plan["notes"]) == warned


@pytest.mark.parametrize(
    ("cards", "settings", "reason"),
    [
        (BOX, {"CUDA_VISIBLE_DEVICES": ""}, "hides every card"),
        (BOX, {"CUDA_VISIBLE_DEVICES": "-1", "FAKE_NVML_STATUS": "18"}, "hides every card"),
        ([], {"FAKE_NVML_STATUS": "12"}, "no NVIDIA driver"),
        ([], {"FAKE_NVML_STATUS": "9", "CUDA_VISIBLE_DEVICES": "0"}, "not loaded"),
        ([], {}, "no NVIDIA card"),
    ],
)
def test_without_a_card_the_plan_is_the_cpu_and_says_why(cards, settings, reason):
    plan = document("plan", cards, **settings)
    assert [rank["name"] for rank in plan["ranks"]] == ["CPU"] and reason in plan["notes"][0]


def test_the_load_of_a_starting_driver_does_not_make_a_card_busy():
    plan = document("plan", [P100, replace(P40, load=98, state="starting")])
    assert [rank["index"] for rank in plan["ranks"]] == [1, 0]


@pytest.mark.parametrize(
    ("card", "flags", "status"),
    [
        # This card is idle only because its job is between two batches.
        (replace(P100, used_mib=2000, load=0), "", "busy: 60% load"),
        (replace(P100, used_mib=2000, load=0), "--load-window 0", "free"),
        # This card's job has ended.
        (replace(P100, used_mib=0, load=0), "", "free"),
        (replace(P100, used_mib=12288, state="leaving"), "--load-window 0.3", "busy: 12 of 16 GiB in use"),
    ],
)
def test_load_and_memory_count_over_a_window(card, flags, status):
    history = " ".join(["0"] * 20 + ["60"] * 12)
    assert document(f"list {flags}", [card], FAKE_HISTORY=history)["cards"][0]["status"] == status


@pytest.mark.parametrize("cuda_status", ["0", "999"])
def test_bad_cards_neither_hide_nor_renumber_the_others(cuda_status):
    cards = [replace(P100, state=state) for state in ("lost", "bare", "forbidden", "mig")] + [P40]
    plan = document("plan", cards, FAKE_CUDA_STATUS=cuda_status)
    assert [rank["uuid"] for rank in plan["ranks"]] == [fake_uuid(4), fake_uuid(1)]
    assert [card["reason"].split()[0] for card in plan["skipped"]] == ["lost:", "unreadable:", "split"]


def test_a_card_that_the_driver_wants_reset_is_left_out_though_it_would_be_the_master():
    plan = document("plan", [P100, replace(P40, state="reset")])
    assert [rank["index"] for rank in plan["ranks"]] == [0]
    assert [(card["index"], card["reason"]) for card in plan["skipped"]] == [(1, "unfit: the driver asks for a reset")]


@pytest.mark.parametrize(
    ("command", "cards", "settings", "words"),
    [
        ("plan", [replace(P100, used_mib=15000), replace(P40, load=90)], {}, "No card is free"),
        ("plan", [replace(P100, state="lost")], {}, "lost"),
        ("plan --gpus 0,", [replace(P100, state="lost"), P40], {}, "card 0 (unknown) is lost"),
        ("plan --gpus 1,", [P100, replace(P40, state="reset")], {}, "card 1 (Tesla P40) is unfit"),
        ("plan", BOX, {"FAKE_NVML_STATUS": "18"}, "Reboot"),
        ("plan", BOX, {"FAKE_NVML_STATUS": "12"}, "CUDA sees 8 cards but NVML"),
    ],
)
def test_unusable_cards_are_an_error_and_never_a_fall_to_the_cpu(command, cards, settings, words):
    assert_refused(planner(command, cards, **settings), words, status=75)
