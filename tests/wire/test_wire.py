import pytest

from fedort import InputError
from fedort.config.settings import LocalSettings
from fedort.rounds.messages import Task
from fedort.wire import protocol
from fedort.wire.address import Address


@pytest.mark.parametrize("text", ["127.0.0.1:0", "127.0.0.2:65535", "[::1]:80", "localhost:80"])
def test_loopback_needs_no_flag(text):
    assert str(Address.parse(text, anywhere=False)) == text


@pytest.mark.parametrize("text", ["0.0.0.0:80", "[::]:80", "localhost.invalid:80", "127.0.0.1.invalid:80"])
def test_anything_else_does(text):
    with pytest.raises(InputError, match="or --insecure"):
        Address.parse(text, anywhere=False)
    assert str(Address.parse(text, anywhere=True)) == text


@pytest.mark.parametrize("text", ["", "8080", ":80", "localhost", "localhost:65536", "http://localhost:80"])
def test_a_malformed_address_is_shown_the_form(text):
    with pytest.raises(InputError, match="write HOST:PORT"):
        Address.parse(text, anywhere=True)


def test_a_task_survives_the_wire_and_one_from_the_future_is_refused():
    task = Task("train", 3, 2**63 - 1, LocalSettings(optimizer="adamw", lr=0.1 + 0.2, steps=4), 0.1)
    text = protocol.encode_task(task)
    assert protocol.decode_task(text) == task
    with pytest.raises(InputError, match=r"`clip`.*upgrade"):
        protocol.decode_task(text.replace('"steps"', '"clip"'))
