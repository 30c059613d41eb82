"""The web port: invitations, signatures, origins and limits, with Python devices and bare HTTP."""

import http.client
import json
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from msgspec.structs import replace

import fedort
from benchmarks.deployment.harness import free_addresses
from fedort.enrollment.enroll import enroll
from fedort.server.web import connections, keys
from fedort.wire import federation_pb2 as pb
from fedort.wire import protocol
from fedort.wire.invitations import Invitation, digest_of, in_link
from fedort.wire.signatures import CHALLENGE, CURVE, SIGNATURE, Signature
from tests.support.commands import PATIENCE, eventually
from tests.support.federation import assert_same_weights

pytestmark = pytest.mark.web

ADA = pb.Caller(protocol_version=1, client_id="ada", instance="one", task_format=2)


def http_call(url, method, path, body=None, headers=None):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE)) as connection:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return response, response.read()


def post(url, method, body, **headers):
    """The error's code and message, or None and the answer's bytes. Then the response."""
    service = "Enrollment" if method == "Redeem" else "Federation"
    headers = {"content-type": "application/proto"} | {k.replace("_", "-"): v for k, v in headers.items()}
    response, content = http_call(url, "POST", f"/fedort.v1.{service}/{method}", body, headers)
    if response.status == 200:
        return None, content, response
    return json.loads(content)["code"], json.loads(content)["message"], response


def invite(folder, name, url="http://127.0.0.1:1", **options):
    return list(enroll(folder, [name], invite=url, **options))[-1].removeprefix(f"{name}: ")


class Device:
    """A device that signs by hand."""

    def __init__(self, url, link):
        self.url, self.invitation, self.key = url, in_link(link), ec.generate_private_key(CURVE)

    def redeem(self):
        point = self.key.public_key().public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)
        request = pb.RedeemRequest(invitation=self.invitation, public_key=point)
        code, answer, response = post(self.url, "Redeem", request.SerializeToString())
        if not code:
            self.key_id, self.challenge = (
                int(pb.Identity.FromString(answer).key_id),
                response.headers[CHALLENGE],
            )
        return code, answer

    def signed(self, body, method="Describe"):
        return {SIGNATURE: str(Signature.of(self.key, self.key_id, self.challenge, method, body))}

    def describe(self, caller=ADA):
        return post(self.url, "Describe", body := caller.SerializeToString(), **self.signed(body))[:2]


@pytest.fixture
def credentials(tmp_path):
    list(enroll(folder := tmp_path / "credentials"))
    return folder


@pytest.fixture
def guarded(serve, credentials):
    return lambda overrides=None, **options: serve(
        overrides, credential=credentials / "server.pem", **{"web": "127.0.0.1:0"} | options
    )


@pytest.fixture
def ada(guarded, credentials):
    device = Device(guarded().web_url, invite(credentials, "ada"))
    assert device.redeem()[0] is None
    return device


def test_invited_and_certified_devices_reach_the_simulated_weights(guarded, credentials, simulate, tmp_path):
    """Over HTTPS with the server's own certificate, which the invitation vouches for."""
    settings = {"rounds": 2, "round.clients": 3, "data.clients": 3, "strategy.name": "scaffold"}
    settings |= {"privacy.secure_aggregation": True}
    server = guarded(settings, web_certificate=credentials / "server.pem")
    list(enroll(credentials, ["cyd"]))
    with ExitStack() as stack:
        for name in "ada", "bob":
            link, data = invite(credentials, name, server.web_url), tmp_path / f"clients/{name}.npz"
            stack.enter_context(fedort.Client(link, data, state_dir=tmp_path / name))
        certified = {"credential": credentials / "devices/cyd.pem"}
        assert fedort.Client(server.address, tmp_path / "clients/cyd.npz", **certified).run()
        run = server.wait(PATIENCE)
    assert_same_weights(run.weights(), simulate(settings, "simulated").weights(), 1e-5)
    assert not (credentials / "devices/ada.pem").exists()


def test_a_link_serves_its_own_device_again_and_no_other(guarded, credentials, tmp_path):
    link, data = invite(credentials, "ada", guarded().web_url), tmp_path / "clients/ada.npz"
    for pasted in f"{link}.", link:
        assert "examples" in fedort.Client(pasted, data, state_dir=tmp_path / "own").check()
    with pytest.raises(fedort.InputError, match="the invitation of ada has been used already"):
        fedort.Client(link, data, state_dir=tmp_path / "another").check()


def test_a_key_and_a_used_invitation_outlast_the_server(guarded, credentials):
    link, first = invite(credentials, "ada"), guarded()
    (ada := Device(first.web_url, link)).redeem()
    recorded = ada.signed(body := ADA.SerializeToString())
    first.stop()
    ada.url = guarded().web_url
    assert "used already" in Device(ada.url, link).redeem()[1]
    code, _, response = post(ada.url, "Describe", body, **recorded)
    assert code == "unavailable"
    ada.challenge = response.headers[CHALLENGE]
    assert ada.describe()[0] is None


def test_an_expired_damaged_foreign_or_revoked_invitation_is_refused(guarded, credentials, tmp_path):
    url, good = guarded().web_url, invite(credentials, "ada")
    renamed = replace(Invitation.read(in_link(good)), name="bob")
    links = {
        "has expired": invite(credentials, "ada", invitation_days=-1),
        "is damaged": good[:-8],
        "copy the whole link": "http://a/#invitation=" + renamed.signed(ec.generate_private_key(CURVE)),
        "for another server": invite(tmp_path / "other", "ada"),
        "has been revoked": invite(credentials, "bob"),
    }
    list(enroll(credentials, revoke=["bob"]))
    for words, link in links.items():
        code, message = Device(url, link).redeem()
        assert code == "unauthenticated" and words in message
    assert not list((credentials / "keys").glob("*.json"))


@pytest.mark.parametrize(
    "make", [lambda: rsa.generate_private_key(65537, 2048), ed25519.Ed25519PrivateKey.generate]
)
def test_an_authority_s_key_may_be_of_any_kind(make):
    class Certificate:
        tbs_certificate_bytes, public_key = b"an authority", (key := make()).public_key

    invitation = Invitation("ada", b"1", 2, 3.0, digest_of(Certificate))
    assert Invitation.verified(invitation.signed(Certificate.key), [Certificate]) == invitation


def test_a_revoked_key_is_shut_out_with_no_restart(ada, credentials, cli):
    assert ada.describe()[0] is None
    cli("enroll", "-o", credentials, "--revoke", "ada").exits(0)
    assert ada.describe() == ("unauthenticated", "the credential of ada has been revoked")


def test_a_key_expires(guarded, credentials):
    device = Device(guarded().web_url, invite(credentials, "ada", days=1 / 86_400))
    assert device.redeem()[0] is None
    eventually(lambda: device.describe()[1] == "the credential of ada has expired", "the key's end")


def test_a_request_serves_once_and_only_as_it_was_signed(ada):
    body, other = ADA.SerializeToString(), pb.Caller(protocol_version=1, client_id="ada", instance="two")
    signed = ada.signed(body)
    assert post(ada.url, "Describe", other.SerializeToString(), **signed)[0] == "permission_denied"
    assert post(ada.url, "Leave", body, **signed)[0] == "permission_denied"
    assert post(ada.url, "Describe", body, **signed)[0] is None
    assert "has been made before" in post(ada.url, "Describe", body, **signed)[1]
    assert "needs an invitation" in post(ada.url, "Describe", body)[1]
    other.client_id = "bob"
    assert ada.describe(other) == ("permission_denied", "ada cannot call as bob")


def test_a_request_cannot_be_replayed_once_its_nonce_is_forgotten(ada, monkeypatch):
    signed = ada.signed(body := ADA.SerializeToString())
    assert post(ada.url, "Describe", body, **signed)[0] is None
    monkeypatch.setattr(keys, "_CHALLENGE_SECONDS", 0.01)
    time.sleep(0.03)
    assert "new challenge" in post(ada.url, "Describe", body, **signed)[1]


def test_only_the_origins_that_it_is_told_may_call(serve):
    url, body = (
        serve(web="127.0.0.1:0", web_origins=["HTTP://localhost:80/app"]).web_url,
        ADA.SerializeToString(),
    )
    assert post(url, "Describe", body, origin=url.rstrip("/"))[0] is None
    assert post(url, "Describe", body, origin="http://localhost")[2].headers["access-control-allow-origin"]
    for origin in "https://example.org", "http://localhost:81", "null":
        assert post(url, "Describe", body, origin=origin)[0] == "permission_denied"
    for outside in {"host": "example.org", "origin": "http://example.org"}, {"x_forwarded_for": "192.0.2.1"}:
        assert "only on its own machine" in post(url, "Describe", body, **outside)[1]


def test_it_has_grpc_s_limits(guarded, credentials):
    (ada := Device(guarded({"server.max_calls": 1}).web_url, invite(credentials, "ada"))).redeem()
    body = pb.UploadChunk(caller=ADA, data=bytes(protocol.MAX_MESSAGE_BYTES)).SerializeToString()
    assert post(ada.url, "UploadOne", body, **ada.signed(body, "UploadOne"))[0] == "resource_exhausted"
    assert post(ada.url, "Redeem", bytes(2**15))[0] == "resource_exhausted"
    assert post(ada.url, "Describe", b"\xff", **ada.signed(b"\xff"))[0] == "invalid_argument"
    body = ADA.SerializeToString()
    answers = (post(ada.url, "Describe", body, **ada.signed(body)) for _ in range(50))
    _, message, response = next(answer for answer in answers if answer[0])
    assert "server.max_calls" in message and int(response.headers[f"trailer-{protocol.RETRY_AFTER}"]) > 0


def test_it_speaks_grpc_web_too(serve):
    body, kind = ADA.SerializeToString(), {"content-type": "application/grpc-web+proto"}
    url, framed = serve(web="127.0.0.1:0").web_url, b"\0" + len(body).to_bytes(4) + body
    _, content = http_call(url, "POST", "/fedort.v1.Federation/Describe", framed, kind)
    assert "bundle.json" in pb.Description.FromString(content[5 : 5 + int.from_bytes(content[1:5])]).files


def test_it_serves_the_page_s_files_and_no_others(serve):
    url = serve(web="127.0.0.1:0").web_url
    response, content = http_call(url, "GET", "/")
    assert b"<html" in content and "default-src 'none'" in response.headers["content-security-policy"]
    assert http_call(url, "GET", "/", headers={"if-none-match": response.headers["etag"]})[0].status == 304
    for path in "/../lock", "/%2e%2e/lock", "/ca.pem", "/demo.json":
        assert http_call(url, "GET", path)[0].status == 404


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"web": "0.0.0.0:0"}, "not a loopback address"),
        ({"web": "127.0.0.1:0", "web_origins": ["https://example.org"]}, "could join without an invitation"),
        ({"web": "127.0.0.1:0", "web_origins": ["example.org"]}, "is not a web address"),
        ({"web": "127.0.0.1:0", "web_certificate": __file__}, "a web certificate is one PEM file"),
        ({"web_origins": ["http://localhost"]}, "need --web"),
    ],
)
def test_a_port_that_is_set_up_wrongly_leaves_no_run(serve, tmp_path, options, words):
    with pytest.raises(fedort.InputError, match=words):
        serve(**options)
    assert not (tmp_path / "run" / "run.json").exists()


def test_a_certificate_that_nobody_vouches_for_is_refused(guarded, credentials, tmp_path):
    list(enroll(tmp_path / "other"))
    server = guarded(web_certificate=tmp_path / "other/server.pem")
    with pytest.raises(fedort.InputError, match="is not trusted"):
        fedort.Client(invite(credentials, "ada", server.web_url), tmp_path / "clients/ada.npz").run()
    assert not list((credentials / "keys").glob("*.json"))


def test_a_device_joins_by_the_command_line_through_an_https_proxy_under_a_path(
    guarded, credentials, cli, tmp_path
):
    server, (outside,) = guarded(), free_addresses(1)
    (tmp_path / "haproxy.cfg").write_text(f"""defaults
  mode http
  option forwardfor
  timeout connect 5s
  timeout client 50s
  timeout server 50s
listen web
  bind {outside} ssl crt {credentials / "server.pem"}
  http-request replace-path /study(/.*) \\1
  server fedort {urlsplit(server.web_url).netloc}
""")
    haproxy = (
        shutil.which("haproxy") or shutil.which("haproxy", path="/usr/sbin") or pytest.skip("no haproxy")
    )
    with subprocess.Popen([haproxy, "-db", "-f", tmp_path / "haproxy.cfg"]) as proxy:
        try:
            printed = cli("enroll", "ada", "-o", credentials, "--invite", f"https://{outside}/study").exits(0)
            link = printed.stdout.split()[-1]
            cli("client", "--server", link, "--data", tmp_path / "clients/bob.npz").exits(0)
        finally:
            proxy.kill()
    assert len(server.wait(PATIENCE).metrics) == 1


def test_an_upload_gets_through_the_limit_on_calls(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(protocol, "CHUNK_BYTES", 8)
    server = serve({"server.max_calls": 30, "local.epochs": 1}, web="127.0.0.1:0")
    with fedort.Client(server.web_url, tmp_path / "clients/ada.npz"):
        assert server.wait(PATIENCE).metrics


def begin_post(url, method, length, **headers):
    connection = socket.create_connection((urlsplit(url).hostname, urlsplit(url).port), PATIENCE)
    headers |= {"host": urlsplit(url).netloc, "content-type": "application/proto", "content-length": length}
    lines = [f"POST /fedort.v1.Federation/{method} HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items())]
    connection.sendall("\r\n".join([*lines, "", ""]).encode() + bytes(2**15))
    return connection


def test_a_device_has_one_large_body_under_way_and_a_revoked_one_none(ada, credentials):
    def begin():
        return begin_post(ada.url, "UploadOne", 2**20, **ada.signed(b"", "UploadOne"))

    with begin() as first:
        assert ada.describe()[0] is None  # by then, the server has seen the first
        with begin():
            assert b" 499 " in first.recv(1000)
    list(enroll(credentials, revoke=["ada"]))
    with begin() as connection:
        assert b" 401 " in connection.recv(1000)


def test_a_connection_that_never_finishes_its_request_is_cut(serve, monkeypatch):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.1)
    url = urlsplit(serve(web="127.0.0.1:0").web_url)
    with (
        socket.create_connection((url.hostname, url.port), PATIENCE) as connection,
        suppress(ConnectionError),
    ):
        connection.sendall(b"GET / HTT")
        assert connection.recv(1) == b""


def test_a_failure_of_the_server_s_is_logged_and_not_told(guarded, credentials, caplog):
    device = Device(guarded().web_url, invite(credentials, "ada"))
    shutil.rmtree(credentials / "keys")
    assert device.redeem() == ("unavailable", "the server has failed; its log says why")
    assert "a call of Redeem failed" in caplog.text and "keys" in caplog.text


def test_a_mistyped_link_is_not_repeated_with_its_secret(credentials, tmp_path):
    link = invite(credentials, "ada")
    with pytest.raises(fedort.InputError, match="is not an address") as error:
        fedort.Client(link.removeprefix("http://"), tmp_path / "any.npz")
    assert in_link(link) not in str(error.value)


def test_released_invitations_and_keys_keep_working(serve, tmp_path):
    stored = shutil.copytree(Path(__file__).parents[1] / "formats/2/invitations", tmp_path / "stored")
    server = serve(credential=stored / "credentials/server.pem", web="127.0.0.1:0")

    def check(name, state):
        link = server.web_url + (stored / f"{name}.txt").read_text()
        return fedort.Client(link, tmp_path / "clients/ada.npz", state_dir=stored / state).check()

    assert check("ada", "ada") and check("bob", "bob")
    for name, words in {"ada": "used already", "cyd": "revoked"}.items():
        with pytest.raises(fedort.InputError, match=words):
            check(name, "another")
