import json
from unittest import mock

import pynvml
import pytest

from dnnlib.errors import InputError
from gpu_planner.cards import nvml
from gpu_planner.cards.card import Card, Inventory
from gpu_planner.cards.catalogue import Readings, model_typed, models, simulated_uuid, with_hardware
from gpu_planner.cards.discovery import discover
from gpu_planner.cards.rigs import read_rig
from gpu_planner.plans.json_output import inventory_json
from gpu_planner.plans.request import Request
from gpu_planner.plans.selection import shortlist
from gpu_planner.plans.workload import Workload
from tests.support import public_file


def test_every_card_is_found_by_each_of_its_names_and_by_nvmls():
    assert len(models()) >= 50
    for model in models():
        assert all(model_typed(name) == model for name in model.names)
        card = with_hardware(Card(0, model.name, None, model.memory_mib, 0))
        assert (card.hardware, card.capability) == (model.hardware, model.capability)
        assert bool(model.hardware.tensor_tflops) == (model.capability >= (7, 0) and "GTX" not in model.name)


@pytest.mark.parametrize(
    ("typed", "name", "gib", "count"),
    [
        ("3090", "RTX 3090", 24, 1),
        ("rtx3090", "RTX 3090", 24, 1),
        ("RTX 4090", "RTX 4090", 24, 1),
        ("2 x GeForce RTX 4090", "RTX 4090", 24, 2),
        ("3\N{MULTIPLICATION SIGN}1080ti", "GTX 1080 Ti", 11, 3),
        ("GTX 1080 Ti", "GTX 1080 Ti", 11, 1),
        ("a100-80", "A100-SXM4-80GB", 80, 1),
        ("A100 80GB", "A100-SXM4-80GB", 80, 1),
        ("NVIDIA A100 80GB PCIe", "A100 80GB PCIe", 80, 1),
        ("3060 12GB", "RTX 3060", 12, 1),
        ("4060 Ti 16GB", "RTX 4060 Ti", 16, 1),
        ("Tesla M40 24GB", "M40 24GB", 24, 1),
        ("RTX 6000 Ada", "RTX 6000 Ada Generation", 48, 1),
        ("Titan RTX", "TITAN RTX", 24, 1),
    ],
)
def test_names_are_taken_as_people_type_them(typed, name, gib, count):
    cards = read_rig(typed)
    assert (len(cards), round(cards[0].memory_mib / 1024)) == (count, gib) and cards[0].name.endswith(name)


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(InputError, match=r"no card that the catalogue knows\. The nearest are .*4090"):
        read_rig("p40,4095")


def test_a_card_that_is_not_listed_is_estimated_from_what_nvml_reports(monkeypatch):
    """An RTX A5500, which has 34.1 TFLOPS and 768 GB/s."""
    memory = mock.Mock(total=24564 << 20, free=24000 << 20)
    answers = {"Name": "NVIDIA RTX A5500", "UUID": "GPU-1", "MemoryInfo": memory, "CudaComputeCapability": (8, 6)}
    answers |= {"NumGpuCores": 10240, "MemoryBusWidth": 384, "HandleByIndex": 1}
    answers |= dict.fromkeys(["MigMode", "UtilizationRates", "Temperature", "ComputeMode"])
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", lambda *_, answer=answer: answer)
    clocks = {pynvml.NVML_CLOCK_SM: 2100, pynvml.NVML_CLOCK_MEM: 8001}
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMaxClockInfo", lambda _, kind: clocks[kind])
    card = nvml._read_card(0)
    assert card.hardware == pytest.approx((34.1, 136, 768), rel=0.06) and card.speed > 3


def test_without_readings_it_counts_as_the_most_similar_card():
    card = with_hardware(Card(0, "NVIDIA GeForce RTX 4090 D", None, 24564, 0, capability=(8, 9)), Readings())
    assert card.hardware == model_typed("4090").hardware
    assert read_rig(str(public_file("nvidia-smi/quadro-p2000-v12.xml")))[0].speed < 0.7


def test_a_listing_keeps_the_figures_of_a_card_that_is_not_in_the_catalogue(tmp_path):
    card = with_hardware(Card(0, "New", "GPU-1", 999, 999, 0, (8, 6)), Readings(1000, 1000, 128, 5000))
    (tmp_path / "rig.json").write_text(inventory_json(Inventory((card,))))
    assert read_rig(str(tmp_path / "rig.json")) == [card]


def test_cards_are_added_to_a_file_or_to_this_machines(tmp_path, monkeypatch):
    mine = public_file("nvidia-smi/dual-gtx-1070.xml")
    cards = read_rig(f"{mine}, rtx3090,{mine}")
    assert [card.name[-4:] for card in cards] == ["1070", "1070", "3090", "1070", "1070"]
    assert [card.index for card in cards] == list(range(5)) and cards[2].uuid == simulated_uuid(2)
    assert cards[0] == read_rig(str(mine))[0]

    (commas := tmp_path / "a,b.json").write_text(json.dumps({"cards": [{"name": "A", "memory_mib": 1}]}))
    assert len(read_rig(str(commas))) == 1
    with pytest.raises(InputError, match=r"no\.json: cannot read"):
        read_rig("p40,no.json")

    monkeypatch.setattr(nvml, "read_cards", lambda window: Inventory((Card(0, "Busy", "GPU-1", 9000, 10, 99),)))
    here, added = read_rig("here,3090")
    assert (here.uuid, here.obstacle, added.index) == ("GPU-1", None, 1)
    monkeypatch.setattr(nvml, "read_cards", lambda window: Inventory(()))
    with pytest.raises(InputError, match="'here' is this machine's cards, but no NVIDIA card was found"):
        read_rig("here,3090")


@pytest.mark.parametrize(("rig", "warned"), [("p40,5090", True), ("a100,m40", False), ("t4,5090", False)])
def test_a_mix_that_no_build_of_torch_serves_is_named(rig, warned):
    notes = shortlist(discover(rig, {}), Request(), Workload()).notes
    assert any("No build of torch has code for both" in note for note in notes) == warned
