import json
import threading
import urllib.error
import urllib.request

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

import fedort
from fedort.server.monitor import Monitor
from tests.support.browser import open_browser
from tests.support.commands import PATIENCE, eventually
from tests.support.devices import Device, leased

MARKUP = '<img src=x onerror="document.title=1">'
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def get(server, path, **options):
    with OPENER.open(urllib.request.Request(server.status_url + path, **options), timeout=PATIENCE) as reply:
        return reply.read().decode()


def test_health_and_metrics_answer_while_a_round_is_evaluated(serve):
    reached, release = threading.Event(), threading.Event()

    def hold(round):
        if round.number == 2:
            reached.set()
            assert release.wait(PATIENCE)

    server = serve({"rounds": 3}, status=0, callbacks=[hold])
    device = Device(server.address, "only")
    for _ in range(2):
        device.take_lease()
        assert device.send(device.delta(0.25)) == ""
    assert reached.wait(PATIENCE)
    try:
        assert Device(server.address, "newcomer").check_in().HasField("wait")
        request = health_pb2.HealthCheckRequest(service="fedort.v1.Federation")
        assert (
            health_pb2_grpc.HealthStub(device.channel).Check(request).status
            == health_pb2.HealthCheckResponse.SERVING
        )
        assert get(server, "healthz") == "ok\n"
        families = text_string_to_metric_families(get(server, "metrics"))
        found = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    finally:
        release.set()
    assert (found["fedort_rounds_completed",], found["fedort_clients_connected",]) == (1, 2)
    assert found["fedort_transferred_bytes_total", "up"] == 2 * 332
    assert (
        found["fedort_round_metric", "test_loss"]
        == json.loads(get(server, "status.json"))["curve"][0]["test_loss"]
    )


@pytest.mark.parametrize(
    ("path", "options", "status"),
    [
        ("../run.json", {}, 404),
        ("", {"method": "POST"}, 501),
        ("", {"headers": {"Host": "elsewhere.example"}}, 421),
    ],
)
def test_the_page_gives_nothing_else(serve, path, options, status):
    with pytest.raises(urllib.error.HTTPError, match=str(status)):
        get(serve(status=0), path, **options)


def test_the_page_stays_on_loopback_unless_told(serve):
    with pytest.raises(fedort.InputError, match="needs --insecure"):
        serve(status="0.0.0.0:0")


def test_a_long_curve_is_thinned_evenly():
    monitor = Monitor({"round": number} for number in range(1, 2001))
    for number in range(2001, 2601):
        monitor.note_round({"round": number})
    rounds = [point["round"] for point in monitor.curve]
    assert len(rounds) == 500 and rounds[-1] == 2600 and max(map(int.__sub__, rounds[1:], rounds)) < 12


def test_the_page_follows_a_run_and_text_stays_text(serve):
    server = serve({"rounds": 3}, status=0)
    with open_browser() as browser:
        browser.open(server.status_url)
        eventually(
            lambda: browser.texts("#state") == ["round 1 needs 1 more of its clients"], "the first state"
        )
        bad = leased(server, MARKUP)
        bad.report(b"")
        good = leased(server, "good")
        good.send(good.delta(0.25))
        eventually(lambda: "1 of 3" in browser.texts("#figures dd"), "the first round")
        assert MARKUP in browser.texts("#devices td") and MARKUP in browser.texts("#failures td")
        loss = json.loads(get(server, "status.json"))["curve"][0]["test_loss"]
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
        eventually(lambda: browser.texts("#state") == ["the server does not answer"], "the last state")
