"""The report, the comparison of runs and the diagnosis in Chromium, which is found on the PATH or named by CHROMIUM."""

import io
import json
import os
import re
import shutil

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.support import run_files as files
from tests.support.commands import python
from tests.support.diagnoses import diagnosis, grey
from tests.support.run_files import add_health, add_score, add_tick, card, plan, snapshot_name, write_grid, write_json
from training.report.comparison import write_comparison
from training.report.diagnosis import LeakExample, Match, Neighbour, write_diagnosis
from training.report.groups import grouped
from training.report.overview import overview_of
from training.report.page import DEATH_MARK, Report
from training.rundir.folder import RunFolder
from training.rundir.health import Cure, Figures, HealthLine

_OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
PHONE = {"viewport": {"width": 375, "height": 667}, "has_touch": True}


@pytest.fixture(scope="module")
def browser():
    name = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not name:
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which(name) or name, args=_OFFLINE)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a lone copy of a folder's report. No page may log an error or ask for another file."""
    pages, trouble, copy = [], [], tmp_path / "copy.html"

    def open_report(folder, best=None, **device):
        Report(folder).update(best or {})
        return open_file(folder / "report.html", **device)

    def open_file(path, clock=False, **device):
        shutil.copy(path, copy)
        page = browser.new_page(offline=True, **device)
        if clock:
            page.clock.install()
        pages.append(page)
        page.on("pageerror", trouble.append)
        page.on("console", lambda message: trouble.append(message.text))
        page.on("request", lambda request: request.url == copy.as_uri() or trouble.append(request.url))
        page.goto(copy.as_uri())
        page.evaluate("new Promise((drawn) => requestAnimationFrame(() => requestAnimationFrame(drawn)))")
        return page

    def open_diagnosis(found, **device):
        with (tmp_path / "diagnosis.html").open("wb") as file:
            write_diagnosis(file, found)
        return open_file(tmp_path / "diagnosis.html", **device)

    open_report.diagnosis = open_diagnosis
    open_report.trouble, open_report.file, open_report.copy = trouble, open_file, copy
    yield open_report
    for page in pages:
        page.close()
    assert not trouble


@pytest.fixture
def run(tmp_path):
    folder = tmp_path / "00000-faces"
    folder.mkdir()
    files.write_options(folder)
    write_json(folder / "plan.json", plan(card(0, "Tesla P40", batch=10), card(1, batch=6), simulated=True))
    write_grid(folder, "reals.png", 250)
    write_grid(folder, "fakes_init.png", 5)
    for kimg, loss, fid in [(10, 4, 90), (20, 3, 30), (30, None, 50), (40, 1, 60)]:
        ranks = {"Rank1/peak_gpu_mem_gb": 7.5, "Rank1/work_sec": 3, "Rank1/waiting_sec": 1}
        add_tick(folder, kimg, {"Loss/G/loss": loss, "Loss/D/loss": 0.5, **ranks})
        add_score(folder, "fid", kimg, {"fid": fid})
        write_grid(folder, f"fakes{kimg:06}.png", kimg)
    return folder


def chart(page, title):
    return page.locator(".chart", has=page.get_by_role("heading", name=title, exact=True))


def centre(element):
    box = element.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def label(figure, text):
    """Where the axis puts that number."""
    figure.scroll_into_view_if_needed()
    return centre(figure.locator("svg").get_by_text(text, exact=True).last)


def grey_on_screen(element):
    picture = Image.open(io.BytesIO(element.screenshot())).convert("L")
    return picture.getpixel((picture.width // 2, picture.height // 2))


def test_the_keyboard_moves_through_the_samples_beside_the_reals(show, run):
    page = show(run, {"fid": snapshot_name(20)})
    fakes, slider = page.locator("#fakes img"), page.get_by_role("slider", name="Point in training")
    assert (grey_on_screen(fakes), grey_on_screen(page.locator("#reals img"))) == (40, 250)
    expect(fakes).to_have_css("image-rendering", "pixelated")
    slider.press("ArrowLeft")
    slider.press("ArrowLeft")
    expect(page.locator("#fakes")).to_contain_text("at 20 kimg Whole sheet Best fid")
    assert grey_on_screen(fakes) == 20
    slider.press("Home")
    assert grey_on_screen(fakes) == 5
    page.get_by_role("button", name="Play").click()
    expect(page.locator("#fakes")).to_contain_text("at 40 kimg")


def test_the_best_score_is_ringed_where_the_axes_say(show, run):
    (run / snapshot_name(20)).touch()
    fid = chart(show(run, {"fid": snapshot_name(20)}), "fid")
    x, y60, y80 = label(fid, "20")[0], label(fid, "60")[1], label(fid, "80")[1]
    assert centre(fid.locator(".best")) == pytest.approx((x, y60 + (y60 - y80) * 1.5), abs=2)
    expect(fid.get_by_role("link")).to_have_attribute("href", snapshot_name(20))


def test_scores_that_lie_far_apart_get_a_log_axis(show, run):
    for kimg, score in [(10, 9000), (20, 100), (30, 2)]:
        add_score(run, "kid", kimg, {"kid": score})
    kid = chart(show(run, {"kid": snapshot_name(20)}), "kid")
    top, middle, bottom = (label(kid, text)[1] for text in ("10,000", "100", "1"))
    assert (centre(kid.locator(".best"))[1], (top + bottom) / 2) == pytest.approx((middle, middle), abs=2)


def test_mouse_and_keyboard_read_values_out_and_the_legend_hides_a_line(show, run):
    page = show(run)
    losses = chart(page, "Losses")
    page.mouse.move(*label(losses, "20"))
    expect(losses.get_by_role("button")).to_have_text(["Generator3", "Discriminator0.5"])
    losses.get_by_role("slider").press("ArrowRight")
    assert losses.get_by_role("slider").get_attribute("aria-valuetext").split() == (
        "30 kimg: Generator \N{EN DASH}, Discriminator 0.5".split()
    )
    losses.get_by_role("button", name="Generator").click()
    expect(losses.locator(".line")).to_have_count(1)


def test_a_phone_shows_the_plan_without_scrolling_sideways_and_reads_out_a_touch(show, run):
    page = show(run, **PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    expect(page.locator("#simulated")).to_be_visible()
    cells = ["Tesla P100 (card 1)", "1", "6", "4", "16 GiB", "7.5 GiB", "25.0%"]
    expect(page.locator("tbody tr").last.locator("th, td")).to_have_text(cells)
    losses = chart(page, "Losses")
    page.touchscreen.tap(*label(losses, "10"))
    expect(losses.get_by_role("button").first).to_have_text("Generator4")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_page_follows_the_colour_scheme_and_its_text_can_be_read(show, run, scheme):
    def luminance(selector, style):
        colour = page.locator(selector).first.evaluate(f"(element) => getComputedStyle(element).{style}")
        channels = [((int(level) / 255 + 0.055) / 1.055) ** 2.4 for level in colour[4:-1].split(",")]
        return 0.2126 * channels[0] + 0.7152 * channels[1] + 0.0722 * channels[2] + 0.05

    page = show(run, color_scheme=scheme)
    paper = luminance("body", "backgroundColor")
    for selector in ("h1", ".aside", "a"):
        ink = luminance(selector, "color")
        assert (paper / ink if scheme == "light" else ink / paper) >= 4.5  # WCAG's level AA


def test_names_stay_text(show, run):
    name = '</script><!--<img src=x onerror="console.log(1)">{{script}}'
    folder = run.rename(run.with_name(os.fsdecode(b"<img src=x>caf\xe9" + b"W" * 100)))
    files.write_options(folder, dataset="/data/<b>&amp;.zip")
    write_json(folder / "plan.json", plan(card(None, f"\udcff{name}")))
    add_score(folder, "<i>", 10, {name: 1})
    page = show(folder, {"<i>": snapshot_name(10)}, **PHONE)
    expect(page.locator("h1")).to_contain_text("<img src=x>caf\\udce9WWW")
    expect(page.locator("#subtitle")).to_contain_text("<b>&amp;.zip")
    expect(page.get_by_role("rowheader")).to_have_text(f"\\udcff{name}")
    expect(chart(page, "<i>")).to_contain_text(name)
    assert page.locator("img").count() == 3
    assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_the_policy_admits_no_other_script_and_no_other_file(show, run):
    page = show(run)
    refused = page.evaluate(
        """(sheet) => new Promise((done) => {
            const refused = [];
            addEventListener("securitypolicyviolation", (event) => refused.push(event.effectiveDirective));
            document.body.append(Object.assign(document.createElement("script"), { text: "1" }));
            const image = Object.assign(new Image(), { src: sheet });
            image.onload = image.onerror = () => setTimeout(() => done(refused.sort()), 100);
        })""",
        (run / "reals.png").as_uri(),
    )
    assert refused == ["img-src", "script-src-elem"]
    show.trouble.clear()


def test_an_empty_folder_and_then_one_tick_show_only_what_there_is(show, tmp_path):
    page = show(tmp_path)
    expect(page.locator("#tiles")).to_contain_text("0 ticks")
    expect(page.get_by_role("heading", level=2)).to_have_count(0)
    add_tick(tmp_path, 0.032, {"Loss/G/loss": 0.7, "Loss/D/loss": None})
    page = show(tmp_path)
    expect(page.get_by_role("heading", level=3)).to_have_text(["Losses"])
    expect(page.locator("#simulated")).to_be_hidden()
    assert page.locator(".dots").get_attribute("d").count("M") == 1
    expect(page.locator("body")).not_to_contain_text(re.compile("undefined|null|Infinity"), use_inner_text=True)


def test_the_page_reloads_itself_unless_it_is_being_read_and_says_how_the_run_has_ended(show, run):
    def after_half_a_minute():
        Report(run).update({})
        shutil.copy(run / "report.html", show.copy)
        page.clock.run_for(31_000)

    with RunFolder() as folder:
        folder.take(run, None)
        folder.record("running")
        page = show(run, clock=True)
        expect(page.locator("#state")).to_have_text("running")
        expect(page.get_by_role("status")).to_be_hidden()
        folder.record("stopped", "Its <time> ran out.")
    page.get_by_role("slider", name="Point in training").press("Home")
    after_half_a_minute()
    expect(page.locator("#moment")).to_have_text("before training")
    page.get_by_role("slider", name="Point in training").press("End")
    after_half_a_minute()
    expect(page.get_by_role("status")).to_have_text("The run has stopped. Its <time> ran out.")
    assert page.title().startswith("(stopped)")


def test_a_run_that_has_died_or_fallen_silent_is_said_to(show, run):
    with RunFolder() as folder:
        folder.take(run, None)
        folder.record("running")
        page = show(run, clock=True)
    page.clock.fast_forward("16:00")
    expect(page.get_by_role("status")).to_contain_text("has probably died")
    files.append(run / "report.html", DEATH_MARK)
    expect(show.file(run / "report.html").get_by_role("status")).to_contain_text("its launcher was killed")


def test_a_change_is_listed_and_marked_where_it_was_made(show, tmp_path):
    files.add_change(folder := files.write_run(tmp_path / "run"), 6, batch=64, kimg=999)
    page = show(folder)
    expect(page.locator("#changes dl")).to_have_text("At 6 kimg--batch changes from 32 to 64.")
    line, flag = (chart(page, "Losses").locator(kind).bounding_box() for kind in (".line", ".flag"))
    assert flag["x"] + flag["width"] / 2 == pytest.approx(line["x"] + line["width"] / 4, abs=3)  # from 4 to 12 kimg


@pytest.mark.parametrize("device", [{}, PHONE], ids=["desk", "phone"])
def test_runs_are_compared_on_one_page_where_their_names_stay_text(show, tmp_path, device):
    name, desc = '<img src=x onerror="console.log(1)">\x1b[2J', "</script><b>{{script}}"
    low, high = files.write_run(tmp_path / "low", gamma=1), files.write_run(tmp_path / name, {"desc": desc}, gamma=10)
    add_tick(high, 14, {"Loss/G/loss": 35})
    files.add_change(high, 6, g_rate=0.001)
    for folder, kimg, fid in ((low, 4, 90), (low, 12, 40), (high, 8, 70)):
        add_score(folder, "fid50k_full", kimg, {"fid50k_full": fid})
    assert python("-m", "training.runs", "compare", low, high, "--out", tmp_path / "both.html").returncode == 0
    page, shown = show.file(tmp_path / "both.html", **device), name.replace("\x1b", "\\x1b")

    expect(page.locator("#runs tbody th")).to_have_text(["low", shown])
    expect(page.locator("#runs tbody tr").last.locator("td")).to_have_text(["unknown", "14", "50", "70", desc, "10"])
    expect(page.locator("#changes dd")).to_have_text(
        f"<img \N{HORIZONTAL ELLIPSIS}{shown[-20:]}: --glr changes from 0.008 to 0.001."
    )
    losses = chart(page, "Generator's loss")
    expect(losses.locator(".line")).to_have_count(2)
    expect(losses.locator(".legend b")).to_have_text(["3", "35"])
    losses.get_by_role("slider").press("Home")
    expect(losses.locator(".legend b")).to_have_text(["1", "10"])
    losses.get_by_role("slider").press("End")
    expect(losses.locator(".legend b")).to_have_text(["\N{EN DASH}", "35"])
    expect(chart(page, "fid50k_full").locator(".legend b")).to_have_text(["40", "70"])

    page.get_by_role("slider", name="Point in training").press("ArrowLeft")
    expect(page.locator("#side-by-side figcaption .aside")).to_have_text(["at 8 kimg"] * 2)
    sheets = page.locator("#side-by-side img").all()
    assert [Image.open(io.BytesIO(each.screenshot())).convert("L").getpixel((50, 50)) for each in sheets] == [2, 20]
    assert sheets[0].bounding_box()["y"] == sheets[1].bounding_box()["y"] and page.locator("img").count() == 2
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]


def test_runs_that_differ_only_in_the_seed_are_one_line_in_a_band(show, tmp_path):
    (study := tmp_path / "study").mkdir()
    files.write_run(study / "other", gamma=10)
    for seed, fids in enumerate([{4: 90, 12: 10}, {4: 70, 8: 60, 12: 30}, {4: 20}]):
        folder = files.write_run(study / f"gamma1-seed{seed}", gamma=1, seed=seed)
        add_score(folder, "kid50k", 12, {"kid50k": seed})
        for kimg, fid in fids.items():
            add_score(folder, "fid50k_full", kimg, {"fid50k_full": fid})
    against_other_reals = {"results": {"fid50k_full": 999}, "snapshot_pkl": snapshot_name(4), "data": "test.zip"}
    files.append(folder / "metric-fid50k_full.jsonl", json.dumps(against_other_reals) + "\n")
    assert python("-m", "training.runs", "compare", study, "--out", tmp_path / "bands.html").returncode == 0
    page = show.file(tmp_path / "bands.html")

    expect(page.locator("#runs tbody th")).to_have_text(["gamma1", "other"])
    cells = ["3 unknown", "12", "50", "20 ± 10", "1 ± 1", "1", "0, 1, 2"]
    expect(page.locator("#runs tbody tr").first.locator("td")).to_have_text(cells)
    (line,) = json.loads(page.locator("#run").text_content())["metrics"][0]["series"]
    # At 8 kimg the first run is halfway between its scores, and the last has ended.
    assert (line["low"], line["y"], line["high"]) == ("20 50 10", "60 55 20", "90 60 30")
    assert chart(page, "fid50k_full").locator(".band").bounding_box()["height"] > 100
    assert chart(page, "kid50k").locator(".whiskers").bounding_box()["height"] > 100
    expect(chart(page, "Generator's loss").locator(".band")).to_have_count(1)

    assert python("-m", "training.runs", "compare", study, "--each", "--out", tmp_path / "each.html").returncode == 0
    expect(chart(show.file(tmp_path / "each.html"), "Generator's loss").locator(".line")).to_have_count(4)


def test_findings_are_announced_with_their_cure_and_marked_on_their_grid_and_chart(show, run):
    command = "python train.py --resume '<b>two  spaces</b>@20'"
    add_health(run, 20.032, variety=1)
    add_health(
        run, 40.032, "collapse", variety=0.25, cures=[{"finding": "collapse", "advice": "Go back.", "command": command}]
    )
    write_grid(run, "reals_augmented.png", 120)
    page = show(run, {"fid": snapshot_name(20)}, permissions=["clipboard-read"])
    expect(page.locator("#findings")).to_contain_text(re.compile(r"at 40\.03.kimg.*Collapse.*Go back\."))
    page.get_by_role("button", name="Copy command").click()
    assert page.evaluate("navigator.clipboard.readText()") == command
    assert [grey_on_screen(page.locator(f"#{name} img")) for name in ("reals", "augmented")] == [250, 120]
    variety = chart(page, "Variety")
    expected = label(variety, "40")[0], label(variety, "0.25")[1]
    assert centre(variety.locator(".alarm")) == pytest.approx(expected, abs=2)
    expect(page.locator("#fakes .badge")).to_have_text(["Collapse"])
    for _ in range(2):
        page.get_by_role("slider", name="Point in training").press("ArrowLeft")
    expect(page.locator("#fakes .badge")).to_have_text(["Best fid"])


def test_a_collapsed_snapshot_gets_no_badge_ring_or_headline(show, run):
    add_health(run, 40.032, "collapse", variety=0.1)
    page = show(run, {"fid": snapshot_name(40)}, **PHONE)
    expect(page.locator("body")).not_to_contain_text("Best", use_inner_text=True)
    expect(page.locator(".best, .ring")).to_have_count(0)
    expect(page.locator("#metrics")).to_contain_text("No snapshot is the best by fid, since all that were scored have")
    expect(page.locator("#augmented")).to_be_hidden()


def test_a_collapsed_run_has_no_best_score_in_a_comparison(show, tmp_path):
    runs = []
    for gamma, seed, fid, *findings in [(1, 0, 5, "collapse"), (2, 0, 40), (2, 1, 6, "collapse")]:
        folder = files.write_run(tmp_path / f"gamma{gamma}-seed{seed}", gamma=gamma, seed=seed)
        add_score(folder, "fid50k_full", 12, {"fid50k_full": fid})
        add_health(folder, 12, *findings)
        write_grid(folder, "reals_augmented.png", 250)
        runs.append(overview_of(folder))
    write_comparison(grouped(runs, ()), tmp_path / "all.html")
    page = show.file(tmp_path / "all.html")
    expect(page.locator("[data-heading='Best fid50k_full']")).to_have_text(["collapsed", "40 (n=1, 1 collapsed)"])
    expect(page.locator("#collapsed")).to_be_visible()
    expect(page.locator("#side-by-side .marks")).to_have_text(["Collapse", ""])


@pytest.mark.parametrize(
    ("figures", "verdict"),
    [
        (Figures(variety=1, copies=0, leak=0), "No sign of collapse, copies or leak That is no proof of quality"),
        (Figures(variety=1), "No sign of collapse That is no proof.*Not checked: copies and leak"),
        (Figures(), "Nothing could be checked Not checked: collapse, copies and leak"),
    ],
)
def test_a_diagnosis_without_findings_clears_only_what_it_has_checked(show, figures, verdict):
    page = show.diagnosis(diagnosis(figures=figures, kimg=None))
    assert re.match(verdict, " ".join(page.locator("#verdict").inner_text().split()))
    expect(page.get_by_role("heading", level=2)).to_have_count(1)
    expect(page.locator("body")).not_to_contain_text(re.compile("undefined|null|NaN|false"), use_inner_text=True)


def test_a_diagnosis_shows_each_fake_beside_its_nearest_reals_and_names_the_copies(show):
    near = [Neighbour("a.png", grey(100), False, 0.123), Neighbour("b.png", grey(200), True, 0.9)]
    found = diagnosis(
        figures=Figures(variety=0.9, copies=0.25, copies_among_reals=0.004, findings=["copies"]),
        cures=[Cure(finding="copies", advice="Go back.", command="train.py --resume run@10")],
        matches=[Match(70 + n, None, grey(10 + n), n == 0, near) for n in range(20)],
        history=[HealthLine(kimg=10, copies=0), HealthLine(kimg=20, copies=0.25)],
    )
    page = show.diagnosis(found)
    expect(page.locator("#verdict")).to_contain_text(
        re.compile("Found: copies.*Go back.train.py --resume run@10", re.S)
    )
    expect(page.locator("#figures .bars")).to_have_text(["Generated0.90Real1.00", "Generated25%Real0.4%"])
    first = page.get_by_role("article").first
    expect(first.locator("figcaption")).to_have_text(["Fake", "0.12a.png", "0.90 flippedb.png"])
    assert list(map(grey_on_screen, first.locator("img").all())) == [10, 100, 200]
    expect(first.locator("img").first).to_have_css("image-rendering", "pixelated")
    assert first.locator("img").first.bounding_box()["width"] == 6 * 16
    page.get_by_role("button", name="Show all 20").click()
    expect(page.locator("article h3")).to_have_text([f"Seed {seed}" for seed in range(70, 90)])
    expect(page.locator("article", has=page.get_by_text("Copy", exact=True)).locator("h3")).to_have_text(["Seed 70"])
    expect(chart(page, "Copies").locator(".legend b")).to_have_text(["25.0%"])


def test_names_stay_text_in_a_diagnosis_and_do_not_widen_a_phone(show):
    markup = """<script>console.log(1)<\\/script><img src=x onerror="console.log('1')"><!--{{policy}}""" + "W" * 160
    name, shown = f"</script>{markup}\u202e\x1b\udcff", f"</script>{markup}\\u202e\\x1b\\udcff"
    wide = grey(0, (256, 64))
    found = diagnosis(
        **dict.fromkeys(("network", "data", "features"), name),
        figures=Figures(leak=0.5, leak_kind=name, findings=["leak"]),
        cures=[Cure(finding="leak", advice=name, command=name)],
        matches=[Match(0, name, wide, False, [Neighbour(name, wide, False, 1)] * 4)],
        leaks=[LeakExample(0, wide, name, name, wide)],
        notes=[name],
    )
    page = show.diagnosis(found, **PHONE)
    expect(page.locator(".finding p, code, .change, .name, #notes li, #sources bdi")).to_have_text([shown] * 12)
    assert page.locator("img").count() == 7 and page.locator("script").count() == 2
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    page.locator("#matches").get_by_role("button", name="Enlarge").click()
    assert page.locator("#matches .name").last.evaluate("(name) => name.scrollWidth == name.clientWidth")
    assert page.evaluate("document.documentElement.scrollWidth") == 375
