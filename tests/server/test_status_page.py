"""The status page, in Chromium."""

import re
import signal

import numpy as np
import pytest

import fedort
from benchmarks.deployment.proxy import Proxy
from tests.support.commands import eventually
from tests.support.devices import Device, leased
from tests.support.status import facts

MARKUP = '<img src=x onerror="document.title=1">'
MOMENT = r"\w+ \d+, \d{4}, \d+:\d\d:\d\d"
ACCURACY, LOSS = (f"#charts > :nth-child({at}) canvas" for at in (1, 2))


@pytest.fixture
def browser(chromium):
    chromium.errors()
    yield chromium
    chromium.open("about:blank")


def state(browser):
    return browser.texts("#state")[0]


def rows(browser, table):
    cells = "[...row.children].map(cell => cell.textContent)"
    return browser.run(f"return [...document.querySelectorAll('#{table} tr')].map(row => {cells})")


def figures(browser):
    return dict(zip(browser.texts("#figures dt"), browser.texts("#figures dd"), strict=False))


def watch(browser, url):
    browser.open(url)
    eventually(lambda: state(browser) != "connecting", "the first state")


def test_the_page_follows_a_run_and_text_stays_text(serve, browser):
    server = serve({"rounds": 3}, status=0)
    browser.open(server.status_url)
    eventually(lambda: browser.texts("#state") == ["round 1 needs 1 more of its clients"], "the first state")
    bad = leased(server, MARKUP)
    bad.report(b"")
    good = leased(server, "good")
    good.send(good.delta(0.25))
    eventually(lambda: "1 of 3" in browser.texts("#figures dd"), "the first round")
    assert MARKUP in browser.texts("#devices td") and MARKUP in browser.texts("#failures td")
    loss = facts(server)["curve"][0]["test_loss"]
    accuracy_chart, loss_chart = (f"#charts > :nth-child({at}) canvas" for at in (1, 2))
    labels = "chart.legend.legendItems.map(item => item.text)"
    assert [browser.chart(c, labels) for c in (accuracy_chart, loss_chart)] == [
        ["test"],
        ["train", "test"],
    ]
    assert browser.chart(loss_chart, "chart.data.datasets[1].data") == [{"x": 1, "y": loss}]
    browser.hover(*browser.spot(loss_chart, "chart.getDatasetMeta(1).data[0]"))
    assert browser.tooltip(loss_chart)[0] == "Round 1"
    assert all(request.startswith(server.status_url) for request in browser.requests())
    assert (browser.all("img"), browser.errors()) == ([], [])
    server.stop()
    eventually(lambda: state(browser) == "stopped: the server has been shut down", "the last state")


@pytest.mark.parametrize(
    ("overrides", "words", "health"),
    [
        ({"rounds": 15}, "complete, 15 of 15", "complete"),
        (
            {"rounds": 15, "local.lr": 0, "stopping.patience": 2},
            "stopped at 3 of 15: test_accuracy did not improve in 2 evaluations",
            "complete",
        ),
        ({"rounds": 15, "local.lr": 1e30}, "stopped: training diverged in round 1", "failed"),
    ],
    ids=["complete", "patience", "diverged"],
)
def test_the_page_shows_how_a_run_ended(serve, browser, tmp_path, overrides, words, health):
    server = serve(overrides, status=0)
    watch(browser, server.status_url)
    with fedort.Client(server.address, tmp_path / "clients/ada.npz"):
        eventually(lambda: state(browser).startswith(words), words)
    server.stop()
    browser.run("contact.at -= 60000; watch()")  # as a minute later
    assert state(browser).startswith(words) and browser.all(f"#state.{health}") and not browser.all(".stale")
    assert figures(browser)["Rounds"] == f"{len(fedort.Run(tmp_path / 'run').metrics)} of 15"


def test_a_site_that_dies_after_reporting_stays_with_its_time(serve, browser, monkeypatch):
    server = serve({"round.clients": 2}, status=0)
    (dying := Device(server.address, "dying")).check_in()
    slow = leased(server, "slow")
    dying.take_lease()
    dying.send(dying.delta(0.25))
    monkeypatch.setattr("fedort.server.roster.EXPIRY_SECONDS", 2)
    watch(browser, server.status_url)
    eventually(
        lambda: slow.check_in() and rows(browser, "failures")[0][1:] == ["dying", "fell silent"], "the loss"
    )
    name, absence, heard, *_ = rows(browser, "devices")[0]
    assert (name, absence) == ("dying", "fell silent") and re.match(MOMENT, heard)


def test_a_deadline_that_one_site_misses_shows_the_retries_and_that_site(serve, browser, tmp_path):
    server = serve({"round.clients": 2, "round.deadline": 1.5}, status=0)
    watch(browser, server.status_url)
    with fedort.Client(server.address, tmp_path / "clients/ada.npz"):
        late = leased(server, "tardy")
        eventually(lambda: late.check_in() and int(figures(browser).get("Attempt", 0)) > 2, "the retries")
        listed = {
            (client, re.sub(r" \(\d+ times\)", "…", what)) for _, client, what in rows(browser, "failures")
        }
        assert ("tardy", "round 1: missed the deadline while training…") in listed
        assert ("", "round 1: fewer than 2 updates came by the deadline; trying again…") in listed
        style = browser.run(
            "const {fontWeight, color} = getComputedStyle(part('state')); return [fontWeight, color]"
        )
        assert "start again" in state(browser) and style == ["600", "rgb(166, 60, 0)"]


def test_a_restart_keeps_the_curves_the_failures_and_the_traffic(serve, browser, tmp_path, monkeypatch):
    monkeypatch.setattr("fedort.server.curves._MAX_POINTS", 8)
    server = serve(overrides := {"rounds": 99, "eval_every": 10}, status=0)
    (bad := leased(server, "bad")).report(b"")
    bad.leave()
    good = Device(server.address, "good")
    for _ in range(35):
        good.take_lease()
        good.send(good.delta(0.01))
    watch(browser, server.status_url)
    eventually(lambda: figures(browser)["Rounds"] == "35 of 99", "the rounds")
    points = "chart.data.datasets.map(set => set.data)"
    before, received = browser.chart(LOSS, points), figures(browser)["Received"]
    assert [point["x"] for point in before[1]] == [10, 20, 30]
    server.stop()

    serve(overrides, status=server.status_url.split(":")[2].strip("/"))
    eventually(lambda: figures(browser).get("Restarts") == "1", "the restart")
    assert (browser.chart(LOSS, points), figures(browser)["Received"]) == (before, received)
    assert [row[1] or row[2] for row in rows(browser, "failures")] == [
        "the server started again, after round 35",
        "bad",
    ]


def assert_goes_stale(browser):
    eventually(lambda: state(browser) == "the server does not answer", "the silence")
    assert re.match(f"Last contact: {MOMENT}", browser.find("#contact").text) and browser.all(".stale")


@pytest.mark.posix("SIGSTOP")
def test_a_frozen_server_is_noticed_and_so_is_its_return(cli, experiment_file, browser, tmp_path):
    server, _ = cli.server(experiment_file, tmp_path / "run", {"data.clients": 3})
    watch(browser, server.says(r"page is at (\S+)")[1])
    server.process.send_signal(signal.SIGSTOP)
    assert_goes_stale(browser)
    server.process.send_signal(signal.SIGCONT)
    eventually(lambda: not browser.all(".stale") and "needs 3 more" in state(browser), "the return")


def test_a_cut_link_is_noticed_and_so_is_its_repair(serve, browser):
    server = serve(status=0)
    with Proxy(server.status_url.split("/")[2]) as link:
        watch(browser, f"http://{link.address}/")
        link.is_cut = True
        assert_goes_stale(browser)
        leased(server, "meanwhile")
        link.is_cut = False
        eventually(
            lambda: not browser.all(".stale") and rows(browser, "devices")[0][0] == "meanwhile", "the repair"
        )


def test_the_page_is_legible_on_a_phone_and_keeps_a_selection(serve, browser):
    def small(round):
        round.metrics["holdout_loss"] = 0.000249 / round.number

    server = serve({"rounds": 9, "round.over_select": 2}, status=0, callbacks=[small])
    phone = {"width": 360, "height": 740, "deviceScaleFactor": 2, "mobile": True}
    browser.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    try:
        watch(browser, server.status_url)
        first, second = leased(server, "first"), leased(server, "second")
        eventually(lambda: (figures(browser)["Working"], figures(browser)["Cohort"]) == ("2", "1"), "both")
        browser.run("getSelection().selectAllChildren(document.querySelector('#devices tr'))")
        selected = browser.run("return String(getSelection())")
        first.send(first.delta(0))
        eventually(lambda: second.check_in() and figures(browser)["Rounds"] == "1 of 9", "the round")
        assert "first" in selected and browser.run("return String(getSelection())") == selected

        assert browser.chart(ACCURACY, "chart.scales.y.min >= 0 && chart.scales.y.max <= 1")
        browser.chart(
            LOSS, "['train', 'test'].map(text => chart.options.plugins.legend.onClick(null, {text}))"
        )
        widest, room, size, ink = browser.chart(
            LOSS,
            "[chart.scales.y._getLabelSizes().widest.width, chart.scales.y.width, "
            "chart.scales.y._resolveTickFontOptions(0).size, chart.legend.legendItems[0].fontColor]",
        )
        assert browser.chart(LOSS, "chart.scales.y.max") < 1e-3 and widest < room and size >= 12
        assert np.mean([int(x) for x in re.findall(r"\d+", ink)[:3]]) < 60  # dark, on a white card
        assert browser.run("return document.documentElement.scrollWidth") <= 360
    finally:
        browser.driver.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
