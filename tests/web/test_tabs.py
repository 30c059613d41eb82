"""Tabs of headless Chromium, in one federation with Python devices."""

import threading
from contextlib import ExitStack, closing

import numpy as np
import pytest

import fedort
from fedort.enrollment.enroll import enroll
from fedort.store.run import read_checkpoint
from fedort.wire import federation_pb2 as pb
from tests.support import federation
from tests.support.browser import open_browser
from tests.support.commands import PATIENCE, eventually
from tests.support.federation import assert_same_weights
from tests.support.web import Tab, as_json

pytestmark = pytest.mark.web

EVERYONE = {"rounds": 3, "round.clients": 3, "data.clients": 3}
WASM = "ort-wasm-simd-threaded.wasm"
COMPLETE = {"complete": True}
NOT_LOCAL = "clinic.test"  # a name for this machine that the browser does not know to be safe


@pytest.fixture(scope="module")
def browser():
    with open_browser(f"--host-resolver-rules=MAP {NOT_LOCAL} 127.0.0.1") as browser:
        yield browser


@pytest.fixture
def tab(browser, proxy):
    """Opens a tab. Each test has an origin of its own, and so its own storage."""
    with ExitStack() as stack:
        yield lambda origin=proxy.origin: stack.enter_context(closing(Tab(browser, origin)))


@pytest.fixture
def host(host, proxy):
    def start(overrides=None, **options):
        server = host(overrides, **{"web_origins": [proxy.origin]} | options)
        proxy.target = server.web_url
        return server

    return start


@pytest.fixture
def data(experiment_file, tmp_path):
    return lambda name: tmp_path / f"clients/{name}.npz"


def test_tabs_and_python_reach_the_simulated_weights_and_a_tab_predicts_alone(host, tab, data, finished_run):
    server = host(EVERYONE)
    url = server.web_url  # another origin than the tabs'
    tabs = [tab().join(url, data(name), id=name) for name in ("ada", "bob")]
    assert fedort.Client(server.address, data("cyd")).run()
    assert [each.outcome() for each in tabs] == [COMPLETE] * 2
    assert_same_weights(server.wait(PATIENCE).weights(), finished_run.weights(), 1e-5)
    assert tabs[0].run("return seen.models")[-3:] == [1, 2, 3]

    server.stop()
    x = federation.examples(5, seed=9)[0]
    predicted = tabs[0].reload().run("return predict(...arguments)", url, as_json({"x": x}))
    assert predicted["round"] == 3
    np.testing.assert_allclose(
        predicted["probabilities"], federation.forward(finished_run.weights(), x)[1], 0, 1e-5
    )


def test_kept_state_outlasts_a_reload_a_second_tab_and_a_restarted_server(host, tab, data, proxy, simulate):
    overrides = EVERYONE | {"rounds": 4, "strategy": {"name": "feddyn", "alpha": 0.5}}
    server = host(overrides)

    def join(own, answers):
        return own.join(proxy.url, data("ada"), answers, id="ada")

    first, bob = join(tab(), 1), tab().join(proxy.url, data("bob"), id="bob")
    with fedort.Client(server.address, data("cyd")) as cyd:
        first.until("seen.isHeld")  # in round 2
        join(first.reload(), 1).until("seen.isHeld")  # in round 3

        second = join(tab(), 1)
        assert second.until("seen.events.length && seen.events") == [{"stage": "waiting", "on": "tab"}]
        first.close()
        second.until("seen.isHeld")  # in round 4

        server.stop()
        server = host(overrides, listen=server.address)
        second.run("release()")
        assert [second.outcome(), bob.outcome()] == [COMPLETE] * 2 and cyd.wait(PATIENCE)
    assert_same_weights(server.wait(PATIENCE).weights(), simulate(overrides, "simulated").weights(), 1e-5)


def test_a_secure_sum_outlasts_a_tab_that_is_closed_in_mid_round(
    host, tab, data, proxy, simulate, monkeypatch
):
    """The tab has dealt out its shares, so the others must give up its key for its masks to cancel."""
    secure, is_uploading = {"rounds": 1, "privacy.secure_aggregation": True}, threading.Event()
    simulated = simulate(secure, "simulated")
    federation.save(data("dee"), federation.examples(50, seed=4))
    server = host(secure | {"round.clients": 4, "data.clients": 4, "privacy.max_dropout": 0.25})

    def alter(method, request, answer):
        if method == "UploadOne" and pb.UploadChunk.FromString(request).caller.client_id == "dee":
            is_uploading.set()
            raise OSError
        return answer()

    proxy.alter = alter
    ada, dee = (tab().join(proxy.url, data(name), id=name, secureOnly=True) for name in ("ada", "dee"))
    with fedort.Client(server.address, data("bob")), fedort.Client(server.address, data("cyd")):
        assert is_uploading.wait(PATIENCE)
        dee.close()
        monkeypatch.setattr("fedort.server.roster.EXPIRY_SECONDS", 4.0)
        assert ada.outcome() == COMPLETE
        run = server.wait(PATIENCE)
    assert read_checkpoint(run.folder, 1).cohort == ("ada", "bob", "cyd") and "attempts" not in run.metrics[0]
    assert_same_weights(run.weights(), simulated.weights(), 1e-5)


def test_a_tab_joins_by_invitation_keeps_its_key_and_is_revoked(host, tab, data, proxy, tmp_path):
    list(enroll(folder := tmp_path / "credentials"))
    link = list(enroll(folder, ["ada"], invite=proxy.url))[-1].removeprefix("ada: ")
    host({"rounds": 3}, credential=folder / "server.pem")
    beats = []

    def alter(method, request, answer):
        body = answer()
        beats.extend([body] * (method == "Heartbeat" and not body.startswith(b"{")))
        return b"" if method == "Redeem" and proxy.calls[method] == 1 else body  # the answer is lost

    proxy.alter = alter
    own = tab().join(proxy.url, data("bob"), id="bob")
    assert "needs an invitation" in own.outcome()["error"]
    own.join(link, data("ada"), 1).until("seen.isHeld")
    eventually(lambda: beats, "a signed heartbeat")
    own.reload().join(proxy.url, data("ada"), 1).until("seen.isHeld")
    assert own.run("return seen.events.find(event => event.stage === 'joined').id") == "ada"
    assert read_checkpoint(tmp_path / "run", 2).cohort == ("ada",) and proxy.calls["Redeem"] == 2
    stored = """const done = request => new Promise(end => request.onsuccess = () => end(request.result));
        const database = await done(indexedDB.open("fedort"));
        const values = await done(database.transaction("values").objectStore("values").getAll());
        return values.filter(value => value.privateKey).map(pair => pair.privateKey.extractable)"""
    assert own.run(stored) == [False]

    list(enroll(folder, revoke=["ada"]))
    own.run("release()")
    outcome = own.outcome()
    assert "the credential of ada has been revoked" in outcome["error"] and outcome["isInput"]


def test_a_plain_http_page_trains_and_stops(host, tab, data, proxy, tmp_path):
    origin = proxy.origin.replace("127.0.0.1", NOT_LOCAL)
    overrides = {"rounds": federation.ENDLESS, "round.clients": 2, "strategy.name": "ditto"}
    server = host(overrides | {"privacy.secure_aggregation": True}, insecure=True, web_origins=[origin])
    own = tab(origin).join(f"{origin}/fedort", data("ada"), id="ada")
    assert own.run("return [isSecureContext, 'subtle' in crypto, 'locks' in navigator]") == [False] * 3
    with fedort.Client(server.address, data("bob")):
        own.until("seen.models.includes(2)")
        own.run("return client.stop()")
    assert own.outcome() == {"complete": False}
    assert read_checkpoint(tmp_path / "run", 2).cohort == ("ada", "bob")


@pytest.mark.exhaustive
def test_a_tab_that_sleeps_through_its_lease_carries_on(
    host, tab, data, proxy, simulate, monkeypatch, caplog
):
    overrides = EVERYONE | {"strategy.name": "scaffold"}
    server = host(overrides)
    own = tab().join(proxy.url, data("ada"), 1, id="ada")
    with fedort.Client(server.address, data("bob")), fedort.Client(server.address, data("cyd")):
        own.until("seen.isHeld")
        own.set_lifecycle("frozen")
        with monkeypatch.context() as patch, caplog.at_level("INFO"):
            patch.setattr("fedort.server.roster.EXPIRY_SECONDS", 4.0)
            eventually(lambda: "client ada " in caplog.text, "the server to give the tab up")
        own.set_lifecycle("active")
        own.run("release()")
        assert own.outcome() == COMPLETE
        run = server.wait(PATIENCE)
    assert_same_weights(run.weights(), simulate(overrides, "simulated").weights(), 1e-5)


def test_the_client_s_own_files_are_fetched_again_after_a_broken_download(host, tab, data, proxy):
    host()
    proxy.breaks.update({"worker.js": 1, WASM: 6})
    own = tab().join(proxy.url, data("ada"), id="ada")
    assert "worker.js cannot be loaded" in own.outcome()["error"]
    assert f"{WASM} cannot be downloaded" in own.run("return client.run().catch(error => error.message)")
    assert (proxy.breaks[WASM], proxy.calls["CheckIn"]) == (2, 0)
    assert own.run("return client.run()") is True


@pytest.mark.exhaustive
def test_a_missing_worker_is_named(tab, data, proxy):
    outcome = tab().join(proxy.url, data("ada"), id="ada", worker="elsewhere.js").outcome()
    assert "elsewhere.js cannot be loaded" in outcome["error"]
