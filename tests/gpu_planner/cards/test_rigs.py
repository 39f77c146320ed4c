import json
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pynvml
import pytest

from dnnlib.errors import InputError
from gpu_planner.cards import host, nvml
from gpu_planner.cards.card import DRAIN_PROBLEM, LOST_PROBLEM, REBOOT_PROBLEM, REMAP_PROBLEM, RESET_PROBLEM, Inventory
from gpu_planner.cards.discovery import discover
from gpu_planner.cards.rigs import cards_from_xml, read_rig
from gpu_planner.cli.tables import inventory_table
from gpu_planner.plans.json_output import inventory_json
from tests.support import public_file
from tests.support.commands import assert_refused, python

JSON = '{"cards": [\n{"name": "Tesla P40 é", "memory_mib": 24576, "used_mib": 576, "capability": "6.1"}]}'
XML = """<?xml version="1.0" encoding="UTF-8"?>
<nvidia_smi_log><gpu><product_name>Tesla P40 é</product_name>
<fb_memory_usage><total>24576 MiB</total><free>24000 MiB</free></fb_memory_usage></gpu></nvidia_smi_log>"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("text", [JSON, XML, f"[me@box ~]$ nvidia-smi -q -x\n{XML}\n$"])
def test_a_rig_file_is_read_however_it_was_saved(tmp_path, text, encoding):
    (tmp_path / "rig").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    (card,) = read_rig(str(tmp_path / "rig"))
    assert (card.name, card.memory_mib, card.free_mib) == ("Tesla P40 é", 24576, 24000)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "neither JSON nor"),
        ('{"cards": []}', "no card"),
        (JSON[:-3], "JSON is broken"),
        (JSON.replace("24576", '"24 GB"'), r"got `str` - at `\$.cards\[0\].memory_mib`"),
        (JSON.replace("24576", "NaN"), "memory_mib"),
        (JSON.replace(": 576", ": 99999"), "used_mib"),
        (JSON.replace("used_mib", "used"), "unknown field `used`"),
        (JSON.replace('"6.1"', '"pascal"'), "capability"),
        ('{"cards": [{"memory_mib": 1}]}', "missing required field `name`"),
        (json.dumps({"cards": [{"name": "a", "memory_mib": 1, "uuid": "GPU-1"}] * 2}), "same UUID"),
        (XML[:-30], "cut short"),
        (XML.replace("</gpu>", ""), "XML is broken"),
    ],
    ids=range(12),
)
def test_a_wrong_rig_file_names_its_fault(tmp_path, text, message):
    (tmp_path / "rig").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        read_rig(str(tmp_path / "rig"))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("p41", "nearest are p4"),
        ("0xp40", "no card"),
        ("0gb", "no size"),
        ("999999999999xp40", "4,096"),
        ("no.json", "cannot read"),
    ],
)
def test_a_wrong_list_names_its_fault(spec, message):
    with pytest.raises(InputError, match=message):
        read_rig(spec)


def test_sizes_and_names_mix():
    assert [card.memory_mib for card in read_rig("2x24GB, P100-12,1.5gib")] == [24576, 24576, 12288, 1536]


def test_the_json_listing_is_a_rig_file(tmp_path):
    (tmp_path / "rig.json").write_text(inventory_json(discover("p100,rtx3090,8gb", {})))
    assert read_rig(str(tmp_path / "rig.json")) == read_rig("p100,rtx3090,8gb")


def test_names_are_shown_as_text(tmp_path):
    (tmp_path / "rig.json").write_text(json.dumps({"cards": [{"name": "[red]:dog:\x1b[2J[/x]", "memory_mib": 1}]}))
    table = inventory_table(discover(str(tmp_path / "rig.json"), {}))
    assert "[red]:dog:\\x1b[2J[/x]" in table and "simulated" in table


@pytest.mark.parametrize(
    ("name", "outcome"),
    [
        ("gtx-1070-ti", 4096),
        ("quadro-p2000-v12", 5120),
        ("rtx-3080-v12", 10240),
        ("a100-sxm4-v12", "split by MIG"),
        ("dual-a5000-busy-v13", "busy: 17.3 of 24 GiB in use"),
        ("dual-gtx-1070", "busy: 98% load"),
    ],
)
def test_real_captures_give_a_plan_or_a_reason(name, outcome):
    result = python("-m", "gpu_planner", "plan", "--json", "--rig", public_file(f"nvidia-smi/{name}.xml"))
    if isinstance(outcome, str):
        assert_refused(result, outcome, status=75)
    else:
        assert [(rank["memory_mib"], rank["batch"]) for rank in json.loads(result.stdout)["ranks"]] == [(outcome, 32)]


UNSUPPORTED, LOST, NEEDS_RESET, UNKNOWN = map(pynvml.NVMLError, (3, 15, 16, 999))


def from_nvml(fields=None, **answers):
    """A card as a mock of NVML gives it. An error is raised, and a query with no answer is unsupported."""

    def field_values(_, ids):
        values = [(fields or {}).get(field, UNSUPPORTED) for field in ids]
        return [
            SimpleNamespace(nvmlReturn=getattr(value, "value", 0), value=SimpleNamespace(uiVal=value))
            for value in values
        ]

    def query(answer):
        return mock.Mock(side_effect=answer) if isinstance(answer, Exception) else mock.Mock(return_value=answer)

    memory = SimpleNamespace(total=24576 << 20, free=24000 << 20)
    answers = {"Count": 1, "HandleByIndex": 0, "Name": "Tesla P40", "UUID": "GPU-1", "MemoryInfo": memory} | answers
    calls = {name: query(UNSUPPORTED) for name in dir(pynvml) if name.startswith("nvmlDeviceGet")}
    calls |= {"nvmlInit": query(None), "nvmlShutdown": query(None), "nvmlDeviceGetFieldValues": field_values}
    calls |= {f"nvmlDeviceGet{name}": query(answer) for name, answer in answers.items()}
    with mock.patch.multiple(pynvml, **calls):
        return nvml.read_cards(window=0).cards[0]


def tagged(path, text):
    for tag in reversed(path.split("/")):
        text = f"<{tag}>{text}</{tag}>"
    return text


def from_capture(more="", name="Tesla P40", total="24576 MiB", free="24000 MiB"):
    memory = tagged("fb_memory_usage", tagged("total", total) + tagged("free", free))
    return cards_from_xml(tagged("nvidia_smi_log/gpu", tagged("product_name", name) + memory + more))[0]


def action(text):
    return tagged("gpu_recovery_action", text)


@pytest.mark.parametrize(
    ("answers", "capture", "problem"),
    [
        ({"fields": {230: 1}}, action("Reset"), RESET_PROBLEM),
        ({"fields": {230: 2}}, action("Reboot"), REBOOT_PROBLEM),
        ({"fields": {230: 3}}, action("Drain P2P"), DRAIN_PROBLEM),
        ({"fields": {230: 4}}, action("Drain and Reset"), RESET_PROBLEM),
        ({"fields": {230: 6}}, action("Bus Reset"), RESET_PROBLEM),
        ({"fields": {230: 7}}, action("System Reboot"), REBOOT_PROBLEM),
        ({"fields": {230: NEEDS_RESET}}, action("GPU requires reset"), RESET_PROBLEM),
        ({"FieldValues": LOST}, action("GPU is lost"), LOST_PROBLEM),
        ({"fields": {226: 1}}, tagged("gpu_reset_status/reset_required", "Yes"), RESET_PROBLEM),
        ({"fields": {226: 0, 227: 1}}, tagged("gpu_reset_status/drain_and_reset_recommended", "Yes"), RESET_PROBLEM),
        ({"RemappedRows": (0, 9, 0, 1)}, tagged("remapped_rows/remapped_row_failure", "Yes"), REMAP_PROBLEM),
        ({"RemappedRows": NEEDS_RESET}, tagged("remapped_rows", "GPU requires reset"), RESET_PROBLEM),
        ({"Temperature": NEEDS_RESET}, tagged("temperature/gpu_temp", "[GPU requires reset]"), RESET_PROBLEM),
        ({"UtilizationRates": LOST}, tagged("utilization/gpu_util", "GPU is lost"), LOST_PROBLEM),
        (
            {"fields": {230: 2}, "Name": NEEDS_RESET},
            action("Reboot") + tagged("product_brand", "GPU requires reset"),
            REBOOT_PROBLEM,
        ),
        (
            {"fields": {230: 1}, "MigMode": (1, 1)},
            action("Reset") + tagged("mig_mode/current_mig", "Enabled"),
            RESET_PROBLEM,
        ),
        ({}, action("N/A"), None),
        ({"fields": {230: 0, 226: 0, 227: 0}}, action("None") + tagged("gpu_reset_status/reset_required", "No"), None),
        ({"fields": {230: 5}}, action("Recover IMEX Domain"), None),
        ({"fields": {230: UNKNOWN}}, action("Unknown Error"), None),
        ({"FieldValues": pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)}, "", None),
        ({}, tagged("gpu_reset_status/reset_required", "Requested functionality has been deprecated"), None),
        ({"RemappedRows": (1, 1, 1, 0)}, tagged("remapped_rows/remapped_row_pending", "Yes"), None),
        ({"Temperature": UNKNOWN}, tagged("temperature/gpu_temp", "Unknown Error") + tagged("fan_speed", "ERR!"), None),
    ],
)
def test_nvml_and_a_capture_agree_on_whether_a_card_is_fit(answers, capture, problem):
    live = from_nvml(**answers)
    assert (live.problem, from_capture(capture).problem, live.uuid) == (problem, problem, "GPU-1")


@pytest.mark.parametrize(
    ("error", "total", "free"),
    [(UNSUPPORTED, "N/A", "N/A"), (UNKNOWN, "Unknown Error", "Unknown Error"), (UNKNOWN, "24576 MiB", "ERR!")],
)
def test_a_card_whose_own_memory_cannot_be_read_is_unreadable(error, total, free):
    assert from_nvml(MemoryInfo=error).problem.startswith("unreadable: ")
    assert from_capture(total=total, free=free).problem.startswith("unreadable: ")


@pytest.mark.parametrize(
    ("name", "capability", "uuid"),
    [("NVIDIA GB10", (12, 1), "GPU-1"), ("Orin (nvgpu)", UNSUPPORTED, "1"), ("Graphics Device", (11, 0), "GPU-1")],
)
def test_a_card_that_shares_the_hosts_memory_is_sized_by_it(tmp_path, monkeypatch, name, capability, uuid):
    monkeypatch.setattr(host, "_memory_mib", lambda root: (65536, 50000))
    card = from_nvml(Name=name, CudaComputeCapability=capability, UUID=uuid, MemoryInfo=UNSUPPORTED)
    assert (card.obstacle, card.uuid, card.memory_mib, card.free_mib) == (None, "GPU-1", 57344, 45904)
    (tmp_path / "rig.json").write_text(inventory_json(Inventory((card,))))
    assert read_rig(str(tmp_path / "rig.json")) == [replace(card, utilization=0)]


def test_a_capture_of_such_a_card_has_its_models_size_or_the_true_reason():
    process = tagged("processes/process_info/used_memory", "7000 MiB")
    card = from_capture(process, "NVIDIA GB10", "N/A", "N/A")
    assert (card.obstacle, card.capability, card.used_mib) == (None, (12, 1), 7000)
    assert card.memory_mib == host.integrated_size(122502)
    assert "shares the host's memory" in from_capture("", "Orin (nvgpu)", "N/A", "N/A").problem
    cached = from_capture("", "NVIDIA Thor", "65536 MiB", "900 MiB")
    assert (cached.obstacle, cached.free_mib) == (None, 57344)


def test_such_a_card_can_be_unfit_too():
    assert from_nvml({230: 1}, Name="NVIDIA GB10", MemoryInfo=UNSUPPORTED).problem == RESET_PROBLEM
    assert from_capture(action("Reset"), "NVIDIA GB10", "N/A", "N/A").problem == RESET_PROBLEM
