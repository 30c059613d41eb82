"""The report in a real browser."""

import json

import numpy as np
import pytest
from PIL import Image

import fedort
from fedort.store.run import LABELS
from tests.support.browser import open_browser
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


@pytest.fixture(scope="module")
def chromium():
    with open_browser() as browser:
        yield browser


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
    where = {"behavior": "allow", "downloadPath": str(tmp_path)}
    browser.driver.execute_cdp_cmd("Browser.setDownloadBehavior", where)
    size = browser.chart(CHART, "[chart.width, chart.height]")
    browser.find("#main figure > button").click()
    eventually((tmp_path / "Test accuracy.png").exists, "the download")
    with Image.open(tmp_path / "Test accuracy.png") as picture:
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
