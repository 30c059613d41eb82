"""The report in a real browser."""

import csv
import io
import itertools
import json
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from selenium.webdriver import Keys

import fedort
from fedort.store.run import LABELS
from tests.support.commands import eventually

MARKUP = "</script><img src=x onerror=alert(1)><!--$title"
SHORTENED = MARKUP[:31] + "…"
CHART = "#main figure:first-child canvas"
LEGEND = "chart.legend.legendItems.map(item => item.text)"
BANDS = "chart.data.datasets.filter(dataset => dataset.fill).length"
TICKS = "chart.scales.x.ticks.map(tick => tick.label)"
RANGE = "[chart.scales.x.min, chart.scales.x.max]"
SECOND_POINT = "chart.getDatasetMeta(0).data[1]"


def history(*accuracies):
    spread = {f"holdout_accuracy_{q}": at / 5 for at, q in enumerate(["min", "p10", "median", "p90", "max"])}
    return [{"test_accuracy": value, "test_loss": 2 * value, MARKUP: value} | spread for value in accuracies]


@pytest.fixture
def page(write_run, tmp_path):
    runs = tmp_path / "<b>runs"
    write_run(runs / "a", history(0.1, 0.5, 0.7), {"strategy.name": MARKUP, "seed": 0})
    write_run(runs / "b", history(0.1, 0.7, 0.9), {"strategy.name": MARKUP, "seed": 1})
    write_run(runs / "<i>c", history(0.2, 0.3, 0.95))
    (runs / "a" / LABELS).write_text(json.dumps({MARKUP: [1, 2, 5]}))
    return fedort.report(runs, tmp_path / "report.html")


@pytest.fixture
def browser(chromium, page):
    chromium.hover(0, 0)
    chromium.open(page)
    yield chromium
    assert chromium.requests() == chromium.errors() == []


def test_names_stay_text(browser):
    assert browser.texts("h1, #legend button") == ["<b>runs", MARKUP, "fedavg"]
    assert MARKUP in browser.texts("#other figcaption")
    assert browser.chart(CHART, LEGEND) == [MARKUP, "fedavg"]
    assert browser.all("img, i, h1 b") == []


def test_pointing_shows_values(browser):
    browser.hover(*browser.spot(CHART, SECOND_POINT))
    assert browser.tooltip(CHART) == [f"{SHORTENED}: 60.00 ± 14.14% (round 2)", "fedavg: 30.00% (round 2)"]

    browser.hover(*browser.spot("#clients canvas", "chart.getDatasetMeta(2).data[0]"))
    name, *quantiles = browser.tooltip("#clients canvas")
    assert (name, quantiles[0], quantiles[2:]) == (
        MARKUP,
        "worst: 0.00%",
        ["median: 40.00%", "90th percentile: 60.00%", "best: 80.00%"],
    )

    browser.hover(*browser.spot("#labels canvas", "chart.getDatasetMeta(1).data[0].getCenterPoint()"))
    assert browser.tooltip("#labels canvas") == [MARKUP, "class 1: 2 (25.00%)", "8 examples"]


def test_hiding_zooming_and_sorting(browser):
    assert browser.chart(CHART, BANDS) == 1
    browser.find("#legend button").click()
    assert (browser.chart(CHART, LEGEND), browser.chart(CHART, BANDS)) == (["fedavg"], 0)
    browser.find("#axes [value=bytes]").click()
    assert {"0 kB", "12 kB"} <= set(browser.chart(CHART, TICKS))

    # Between the points at 4 and 8 kB, where the line must still be drawn.
    browser.point_at(CHART, right=-20).click_and_hold().move_by_offset(60, 0).release().perform()
    start, end = browser.chart(CHART, RANGE)
    assert 4 < start < end < 8
    assert browser.chart("#other canvas", RANGE) == pytest.approx([start, end])
    assert browser.chart(CHART, "chart.data.datasets[0].data.map(point => point.x)") == [4, 8]

    browser.find("#reset").click()
    assert (browser.chart(CHART, RANGE), browser.chart(CHART, LEGEND)) == ([0, 12], [MARKUP, "fedavg"])
    browser.point_at("#figures thead th:nth-child(3)").click().perform()
    assert browser.texts("#figures tbody th") == ["fedavg", MARKUP]


def test_a_tap_shows_values_and_a_pinch_zooms(browser):
    x, y = browser.spot(CHART, SECOND_POINT)
    browser.touch([(x, y)])
    assert "fedavg: 30.00% (round 2)" in browser.tooltip(CHART)
    browser.touch(*([(x - apart, y), (x + apart, y)] for apart in range(20, 90, 10)))
    eventually(lambda: browser.find("#reset").is_displayed(), "the zoom")
    start, end = browser.chart("#other canvas", RANGE)
    assert 0 < start < 2 < end < 3


def test_a_chart_is_saved_as_a_picture(browser, tmp_path):
    size = browser.chart(CHART, "[chart.width, chart.height]")
    with Image.open(download(browser, tmp_path, "PNG")) as picture:
        pixels = np.asarray(picture.convert("RGBA"))
    assert pixels.shape[1] == 1800 and pixels[..., 3].min() == 255
    for colour in (0x00, 0x72, 0xB2), (0xE6, 0x9F, 0x00):
        is_series = (pixels[..., :3] == colour).all(axis=2)
        assert is_series[:-70].sum() > 1000 and is_series[-70:].any()  # its line, and its key in the legend
    assert browser.chart(CHART, "[chart.width, chart.height]") == size


def test_the_theme_reaches_the_charts(browser, page):
    corner = "[...chart.ctx.getImageData(0, 0, 1, 1).data]"
    assert browser.chart(CHART, corner) == [255] * 4
    browser.open(page, scheme="dark")
    assert browser.chart(CHART, corner) == [0x1A, 0x1E, 0x25, 255]
    browser.find("#dark").click()
    assert browser.chart(CHART, corner) == browser.chart("#labels canvas", corner) == [255] * 4


def test_a_loss_that_blew_up_leaves_the_chart(chromium, write_run, tmp_path):
    write_run("runs/calm", [{"test_loss": loss} for loss in (2, 1)])
    write_run("runs/wild", [{"test_loss": loss} for loss in (2, 1e30)], {"local.lr": 9})
    chromium.open(fedort.report(tmp_path / "runs", tmp_path / "report.html"))
    assert chromium.texts("#main figcaption small")[0] == "off the scale: wild"
    assert 2 <= chromium.chart(CHART, "chart.scales.y.max") < 3
    chromium.find("#log").click()
    assert chromium.chart(CHART, "chart.scales.y.type") == "logarithmic"
    assert chromium.errors() == []


def download(browser, folder, kind):
    browser.driver.execute_cdp_cmd(
        "Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(folder)}
    )
    browser.find(f"#main [aria-label='Save Test accuracy as {kind}']").click()
    return eventually(lambda: list(folder.glob(f"Test accuracy.{kind.lower()}")), "the download")[0]


def test_a_chart_is_saved_as_a_drawing_and_as_data(browser, tmp_path):
    with download(browser, tmp_path, "CSV").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["series", "metric", "round", "mean", "deviation", "seeds"]
    assert rows[1] == [MARKUP, "test_accuracy", "2", "0.6", "0.1414", "2"] and len(rows) == 6

    drawing = download(browser, tmp_path, "SVG")
    texts = {node.text for node in ElementTree.parse(drawing).iterfind(".//{*}text")}
    assert {"Test accuracy", MARKUP, "fedavg", "Rounds"} <= texts
    with Image.open(download(browser, tmp_path, "PNG")) as picture:
        expected = np.asarray(picture.convert("RGB").reduce(2), float)
    browser.open(drawing)
    with Image.open(io.BytesIO(browser.find("svg").screenshot_as_png)) as picture:
        shown = np.asarray(picture.convert("RGB"), float)
    assert (
        (np.abs(shown - expected).max(axis=2) > 100).mean() < 0.005 < (expected.min(axis=2) < 150).mean() / 2
    )


def test_the_keyboard_reads_a_chart(browser):
    browser.find("#main figure:first-child menu button:last-child").send_keys(Keys.TAB)
    assert "fedavg: 95.00% (round 3)" in browser.tooltip(CHART)
    browser.driver.switch_to.active_element.send_keys(Keys.ARROW_LEFT)
    assert "fedavg: 30.00% (round 2)" in browser.texts("#main output")[0]
    browser.find("#clients figure:first-child menu button:last-child").send_keys(Keys.TAB, Keys.HOME)
    assert browser.tooltip("#clients canvas")[:2] == [MARKUP, "worst: 0.00%"]


def test_after_back_the_controls_and_the_charts_agree(browser):
    browser.run("addEventListener('unload', () => {})")  # as when the browser has not kept the page alive
    for control in "#axes [value=bytes]", "#log":
        browser.find(control).click()
    browser.driver.get("about:blank")
    browser.driver.back()
    axis = browser.find("#axes label:has(:checked)").text.strip()
    assert browser.chart(CHART, "chart.options.scales.x.title.text") == axis
    is_log = browser.chart("#main figure:nth-child(2) canvas", "chart.scales.y.type") == "logarithmic"
    assert browser.find("#log").is_selected() == is_log


@pytest.fixture
def wide_page(write_run, tmp_path):
    scores = ["accuracy", "auc", "f1", "precision", "recall", "balanced_accuracy", "loss"]
    for at, (name, seed) in enumerate(itertools.product(["b 10", "b 9", "a"], [0, 1])):
        lines = [
            {
                f"{source}_{score}": 0.5 + 0.01 * n + at / 99
                for source in ("test", "holdout")
                for score in scores
            }
            | {f"holdout_accuracy/site-{n}": n * (1 - seed) / 20, "epsilon": n, "simulated_time": 60 * n}
            for n in range(1, 16 - 3 * (at == 1))
        ]
        keys = {
            f"local.{key}": len(name) / 7
            for key in ("lr", "momentum", "eps", "weight_decay", "clip_norm", "batch_size")
        }
        write_run(f"runs/{at}", lines, {"strategy.name": name, "seed": seed, "rounds": 15} | keys)
    return fedort.report(tmp_path / "runs", tmp_path / "wide.html")


def viewport(browser, width):
    size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    browser.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)


def test_tables_and_charts_fit_a_laptop_a_phone_and_paper(chromium, wide_page):
    cut = (
        "return [...document.querySelectorAll(arguments[0])].filter(e => "
        "e.getBoundingClientRect().right > innerWidth).length"
    )
    chromium.open(wide_page)
    try:
        viewport(chromium, 1280)
        assert chromium.run("const box = figures.parentNode; return box.scrollWidth - box.clientWidth") == 0
        viewport(chromium, 390)
        left = (
            "figures.parentNode.scrollLeft = 999; return "
            "figures.rows[1].cells[0].getBoundingClientRect().left"
        )
        assert 0 <= chromium.run(left) < 20

        viewport(chromium, 700)  # what A4 leaves between its margins
        chromium.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": "print"})
        chromium.run("dispatchEvent(new Event('beforeprint'))")
        assert chromium.run(cut, "th, td, figure > svg") == 0
        assert not any(canvas.is_displayed() for canvas in chromium.all("canvas"))
        assert "14" in chromium.texts("#main figure:first-child > svg text")
        chromium.run("dispatchEvent(new Event('afterprint'))")
        assert chromium.all("figure > svg") == []
    finally:
        chromium.driver.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    assert chromium.errors() == []


def test_the_worst_client_a_seed_that_ends_and_sorting_by_name(chromium, wide_page):
    chromium.open(wide_page)
    assert "each client's latest score, in every seed" in chromium.texts("#clients figcaption")[0]
    assert chromium.chart("#clients canvas", "chart.data.datasets[0].data")[0] == [0, 75]
    marks = chromium.chart(
        CHART, "chart.data.datasets.flatMap(line => line.pointStyle?.indexOf('triangle') ?? [])"
    )
    assert sorted(marks) == [-1, -1, 12]
    chromium.point_at("#figures thead th").click().perform()
    assert chromium.texts("#figures tbody th") == ["a", "b 9", "b 10"]
