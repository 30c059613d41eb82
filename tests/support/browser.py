"""A real, headless Chromium, for the tests of any page."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from tests.support.commands import eventually

_FLAGS = """--headless --disable-gpu --disable-quic --disable-dev-shm-usage --no-first-run --disable-sync
--disable-background-networking --disable-component-update --window-size=1440,1000"""


class Browser:
    """Elements are named by CSS selectors. `driver` is Selenium's, for whatever else a test needs."""

    def __init__(self, driver):
        self.driver = driver

    def open(self, page, scheme="light"):
        """A file or a URL, as a reader who prefers this colour scheme sees it."""
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        self.driver.get(page.absolute().as_uri() if isinstance(page, Path) else page)

    def all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def find(self, selector):
        """The first match, once there is one."""
        return eventually(lambda: self.all(selector), selector)[0]

    def texts(self, selector):
        """Read in one step, so it is safe on a page that updates itself."""
        return self.run(
            "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
        )

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def point_at(self, selector, right=0, down=0):
        """Actions that start at an offset from an element's centre. Add to them, and call `perform()`."""
        element = self.find(selector)
        self.run("arguments[0].scrollIntoView({block: 'center'})", element)
        return webdriver.ActionChains(self.driver, duration=0).move_to_element_with_offset(
            element, right, down
        )

    def chart(self, canvas, expression):
        """A JavaScript expression's value, where `chart` is the Chart.js chart on that canvas."""
        return self.run(f"const chart = Chart.getChart(arguments[0]); return {expression}", self.find(canvas))

    def spot(self, canvas, expression):
        """Scroll to the point `{x, y}` of a chart that the expression gives, and return its position."""
        self.run("arguments[0].scrollIntoView({block: 'center'})", self.find(canvas))
        x, y, box = self.chart(
            canvas, f"[({expression}).x, ({expression}).y, chart.canvas.getBoundingClientRect()]"
        )
        return round(box["x"] + x), round(box["y"] + y)

    def hover(self, x, y):
        self.driver.execute_cdp_cmd("Input.dispatchMouseEvent", {"type": "mouseMoved", "x": x, "y": y})

    def touch(self, *steps):
        """One gesture. Each step lists where the fingers are, as (x, y)."""
        for at, fingers in enumerate([*steps, []]):
            kind = "touchStart" if at == 0 else "touchMove" if fingers else "touchEnd"
            points = [{"x": x, "y": y, "id": id} for id, (x, y) in enumerate(fingers)]
            self.driver.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

    def tooltip(self, canvas):
        """The lines of a chart's tooltip, once it shows."""
        lines = "[...t.title, ...t.body.flatMap(part => part.lines), ...t.footer]"
        return eventually(
            lambda: self.chart(canvas, f"(t => t.opacity && {lines})(chart.tooltip)"), "a tooltip"
        )

    def errors(self):
        """Failed scripts, loads and security checks since the last call."""
        return [entry["message"] for entry in self.driver.get_log("browser") if entry["level"] == "SEVERE"]

    def requests(self):
        """What the page has fetched besides itself."""
        return self.run("return performance.getEntriesByType('resource').map(entry => entry.name)")


@contextmanager
def open_browser(*flags):
    """Without Chromium, the test is skipped, which fails it in CI."""
    binary = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    chromedriver = shutil.which("chromedriver")
    if not (binary and chromedriver):
        pytest.skip("no browser: chromium and chromedriver must be on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in [*_FLAGS.split(), *flags, *["--no-sandbox"] * is_root]:  # root cannot have one
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(chromedriver)) as driver:
        yield Browser(driver)
