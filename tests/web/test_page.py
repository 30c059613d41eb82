"""The page of `fedort server --web` and of `fedort demo --web`, in a real Chromium."""

import re
import threading
from contextlib import ExitStack
from urllib.parse import urlsplit

import numpy as np
import pytest
from selenium.webdriver import ActionChains, Keys

import fedort
from fedort.enrollment.enroll import enroll
from tests.support.commands import PATIENCE, eventually

pytestmark = pytest.mark.web

MARKUP = "<img src=x>"
TABLE = f"note;age;{MARKUP};outcome\n" + "".join(
    f"<i>Jürg</i>;{30 + at};{at % 7},5;{'<b>ill' if at % 7 > 3 else 'well'}\n" for at in range(40)
)
EXPERIMENT = f"""
rounds = 3
model.name = "linear"
round.clients = 1

[data]
features = ["age", "{MARKUP}"]
target = "outcome"
classes = ["well", "<b>ill"]
standardize = true
"""
# Digits as people write them: strokes through x,y on a pad of 100 by 100.
DRAWINGS = [
    ["50,15 36,22 29,45 32,72 48,85 64,76 71,50 66,24 50,15"],
    ["52,15 50,50 49,85"],
    ["32,30 40,17 56,15 66,28 60,48 44,68 31,84 52,83 73,84"],
    ["33,22 50,14 65,22 62,38 47,48 64,54 70,70 56,85 32,80"],
    ["46,15 36,40 28,60 50,61 74,59", "61,35 60,60 58,87"],
    ["69,16 38,17 35,46 54,42 68,54 67,74 52,86 32,80"],
    ["58,14 42,28 33,55 36,78 52,86 67,76 66,58 50,53 35,62"],
    ["30,18 68,17 58,48 45,86", "38,52 72,50"],
    ["50,15 35,22 37,38 62,58 66,76 50,86 34,76 39,58 62,38 65,22 50,15"],
    ["65,24 52,14 36,21 34,38 48,46 65,36 66,22 68,55 63,78 50,86 35,82"],
]


@pytest.fixture
def browser(chromium):
    """At a phone's width, with nothing remembered from another test that had the same port."""
    screen = {"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": False}
    chromium.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    chromium.errors()
    yield chromium
    origin = chromium.run("return location.origin")
    chromium.open("about:blank")
    chromium.driver.execute_cdp_cmd("Storage.clearDataForOrigin", {"origin": origin, "storageTypes": "all"})


@pytest.fixture
def table(tmp_path):
    (path := tmp_path / "ward &amp; co.csv").write_text(TABLE, "utf-8")
    return path


@pytest.fixture
def credentials(tmp_path):
    list(enroll(folder := tmp_path / "credentials"))
    return folder


@pytest.fixture
def host(tmp_path):
    """Starts a server for the table."""
    (path := tmp_path / "experiment.toml").write_text(EXPERIMENT)
    with ExitStack() as stack:

        def start(overrides=None, credentials=None, web="127.0.0.1:0", name="run", **options):
            experiment = fedort.Experiment.load(path, overrides or {})
            options |= {"web": web, "credential": credentials and credentials / "server.pem"}
            return stack.enter_context(
                fedort.Server(experiment, tmp_path / name, listen="127.0.0.1:0", **options)
            )

        yield start


def invite(credentials, server, name="st-mary", **options):
    return list(enroll(credentials, [name], invite=server.web_url, **options))[-1].removeprefix(f"{name}: ")


def shows(browser, pattern):
    """Wait for visible text. Whatever the page shows must fit the screen."""
    match = eventually(lambda: re.search(pattern, browser.run("return document.body.innerText")), pattern)
    assert browser.run("const page = document.documentElement; return page.scrollWidth <= page.clientWidth")
    return match


def press(browser, label):
    """Reach a button with the Tab key, and press it with Enter."""
    shows(browser, f"(?m)^{label}$")
    for _ in range(40):
        if browser.run("return document.activeElement.closest('button')?.textContent") == label:
            return ActionChains(browser.driver).send_keys(Keys.ENTER).perform()
        ActionChains(browser.driver).send_keys(Keys.TAB).perform()
    pytest.fail(f"the keyboard does not reach {label}")


def choose(browser, table):
    shows(browser, "Your data")
    browser.find("#file").send_keys(str(table))


def enter(browser, server, name="ward"):
    browser.open(server.web_url)
    shows(browser, "A name for this device")
    browser.find("#name").send_keys(name, Keys.ENTER)


def assert_kept_to_itself(browser, url):
    """The policy blocks a request elsewhere, which logs an error."""
    assert browser.requests()
    assert [name for name in browser.requests() if not name.startswith(url)] == []
    assert browser.errors() == []


def test_an_invited_site_trains_on_its_file_by_keyboard(browser, host, credentials, table):
    server = host(credentials=credentials)
    browser.open(invite(credentials, server))
    shows(browser, "You are invited")
    assert "invitation" not in browser.driver.current_url
    assert not list(credentials.glob("keys/*.json"))  # as when a mail scanner opens the link
    browser.driver.refresh()
    press(browser, "Accept the invitation")
    shows(browser, "This device is st-mary")
    assert list(credentials.glob("keys/*.json"))

    browser.driver.refresh()  # it remembers who it is
    choose(browser, table)
    shows(browser, "Read 40 examples from 3 columns of ward &amp; co.csv")
    assert browser.texts("#summary th")[:4] == ["note (not used)", "age", MARKUP, "outcome"]
    assert browser.texts("#summary td")[:4] == ["<i>Jürg</i>", "30", "0,5", "well"]
    assert browser.texts("#summary .bars li") == ["well24", "<b>ill16"]
    assert browser.all("main :is(img, i, b)") == []
    assert any("to standardize" in line for line in browser.texts("#leaves li"))

    press(browser, "Join")
    shows(browser, "The run is complete")
    assert browser.texts("#round") == ["3 of 3"]
    assert float(browser.texts("#loss")[0]) > 0
    assert len(server.wait(PATIENCE).metrics) == 3
    assert_kept_to_itself(browser, server.web_url)


def test_a_file_s_problems_are_told_and_can_be_mended(browser, host, table):
    table.write_text(TABLE.replace(";31;", ";<b>old;"), "cp1252")
    enter(browser, host(), MARKUP)
    choose(browser, table)
    shows(browser, "this is not text in utf-8")
    browser.find("#encoding").send_keys("W")
    shows(browser, 'row 3, column age: "<b>old" is not a number')
    assert not browser.find("#join").is_displayed()
    (mended := table.with_name("mended.csv")).write_text(TABLE, "cp1252")
    choose(browser, mended)
    shows(browser, "Read 40 examples")
    assert browser.find("#join").is_displayed()
    assert browser.texts("#device, #data-alert") == [MARKUP, ""]
    assert browser.all("main :is(img, i, b)") == []


def draw(browser, strokes, size=1.0, touch=False):
    press(browser, "Clear")
    browser.run("arguments[0].scrollIntoView({block: 'center'})", pad := browser.find("#pad"))
    box = browser.run("return arguments[0].getBoundingClientRect()", pad)
    for stroke in strokes:
        points = np.array([point.split(",") for point in stroke.split()], float)
        points = (points * size * box["width"] / 100 + [box["x"], box["y"]]).round().tolist()
        if touch:
            browser.touch(*([point] for point in points))
            continue
        kinds = ["mousePressed", *["mouseMoved"] * (len(points) - 1), "mouseReleased"]
        for kind, (x, y) in zip(kinds, [*points, points[-1]], strict=True):
            event = {"type": kind, "x": x, "y": y, "button": "left", "buttons": int(kind != "mouseReleased")}
            browser.driver.execute_cdp_cmd("Input.dispatchMouseEvent", event)


def test_the_demo_ends_with_its_accuracy_and_a_model_that_reads_drawings(browser, cli, tmp_path):
    demo = cli("demo", "--web", "127.0.0.1:0", "-o", tmp_path / "demo")
    url = eventually(lambda: re.search(r"http://\S+", demo.stdout), "the address")[0]
    browser.open(url)
    press(browser, "Join")
    shows(browser, "The run is complete")
    assert float(re.search(r"Test accuracy: (.+)%", demo.exits(0).stdout)[1]) > 94

    # The server has ended, and the model is still here.
    shows(browser, r"After round 15, the model reads this as 3")
    assert int(shows(browser, r"reads (\d+) of this tab’s 237 digits")[1]) > 225
    browser.all("#samples button")[7].send_keys(Keys.SPACE)
    shows(browser, "reads this as 7")
    for digit, strokes in enumerate(DRAWINGS):
        draw(browser, strokes, size=0.5 if digit % 3 else 1, touch=digit % 2)
        browser.find("#guess-status[aria-busy=false]")
        assert browser.texts("#guess") == [str(digit)]
    assert len(browser.texts("#probabilities li")) == 10
    assert_kept_to_itself(browser, url)


@pytest.mark.exhaustive
def test_a_missing_expired_used_or_revoked_invitation_is_explained(browser, host, credentials):
    server = host(credentials=credentials)

    def accept(link):
        browser.open("about:blank")
        browser.open(link)
        press(browser, "Accept the invitation")

    browser.open(server.web_url)
    shows(browser, "This server needs an invitation")
    accept(invite(credentials, server, "late", invitation_days=-1))
    shows(browser, "The invitation cannot be used\n+.*expired")
    accept(link := invite(credentials, server))
    shows(browser, "This device is st-mary")
    list(enroll(credentials, revoke=["st-mary"]))
    browser.driver.refresh()
    shows(browser, "The server no longer accepts this device\n+.*revoked")

    accept(link := invite(credentials, server, "st-anne"))
    shows(browser, "This device is st-anne")
    forget = {"origin": browser.run("return location.origin"), "storageTypes": "all"}
    browser.open("about:blank")
    browser.driver.execute_cdp_cmd("Storage.clearDataForOrigin", forget)  # as in another browser
    accept(link)
    shows(browser, "The invitation cannot be used\n+.*used")


@pytest.mark.exhaustive
def test_a_second_tab_waits_and_takes_over_when_the_first_leaves(browser, host, table):
    may_go_on = threading.Event()
    server = host(on_round=lambda _: may_go_on.wait(PATIENCE) and None)
    enter(browser, server)
    choose(browser, table)
    press(browser, "Join")
    shows(browser, "1 of 3")
    first = browser.driver.current_window_handle
    browser.driver.switch_to.new_window("tab")
    second = browser.driver.current_window_handle
    browser.open(server.web_url)
    choose(browser, table)
    press(browser, "Join")
    shows(browser, "already taking part in another tab")

    browser.driver.switch_to.window(first)
    press(browser, "Leave")
    shows(browser, "You have left")
    may_go_on.set()
    browser.driver.switch_to.window(second)
    shows(browser, "The run is complete")
    browser.driver.close()
    browser.driver.switch_to.window(first)


@pytest.mark.exhaustive
def test_a_server_that_has_gone_is_explained(browser, host, table):
    enter(browser, server := host({"round.clients": 2}))
    choose(browser, table)
    press(browser, "Join")
    shows(browser, "This tab is taking part")
    server.stop()
    shows(browser, "The server does not answer. This tab keeps trying")
    press(browser, "Leave")
    shows(browser, "You have left")
    choose(browser, table.rename(table.with_name("other.csv")))
    shows(browser, "The server does not answer")


@pytest.mark.exhaustive
def test_joining_agrees_only_to_the_terms_that_were_shown(browser, host, table):
    enter(browser, first := host(), "wrad")
    press(browser, "Use another name")
    shows(browser, "A name for this device")
    enter(browser, first)
    choose(browser, table)
    shows(browser, "for 3 rounds(.|\n)*Read 40 examples")
    address = urlsplit(first.web_url).netloc
    first.stop()
    rounds = []
    host({"rounds": 2}, web=address, name="a &lt; b", on_round=rounds.append)
    press(browser, "Join")
    shows(browser, "for 2 rounds(.|\n)*run has changed")
    assert browser.texts("#device, #round, #job dd:first-of-type") == ["ward", "a &lt; b", "–"]
    assert not rounds
    press(browser, "Join")
    shows(browser, "The run is complete")
    assert rounds


@pytest.mark.exhaustive
def test_a_run_that_needs_python_is_declined_by_name(browser, host):
    pictures = {"data.features": ["x"], "model.input_shape": [1, 8, 8], "data.augment": ["flip"]}
    enter(browser, host(pictures))
    shows(browser, r"This page cannot do that\n+.*data\.augment")
