"""Both state machines, with the messages carried by hand."""

import random
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from fedort.rounds.messages import Masking
from fedort.secure_aggregation import shamir
from fedort.secure_aggregation.masker import Masker
from fedort.secure_aggregation.phases import Abort, Phase, traffic
from fedort.secure_aggregation.unmasker import Unmasker, are_usable

MASKING = Masking(16, 1 / 3, 0.05)
WORDS = 50


class Attempt:
    def __init__(self, size, least=2, words=WORDS):
        self.devices = {f"c{n}": Masker(MASKING, least) for n in range(size)}
        self.plain = {
            c: np.random.default_rng(n).integers(0, 99, words, np.uint32) for n, c in enumerate(self.devices)
        }
        self.server = Unmasker(
            {c: device.keys for c, device in self.devices.items()},
            MASKING,
            dict.fromkeys(self.devices, 2),
            words,
            4 * words,
        )
        self.words, self.masked = words, {}

    def play(self, silent=()):
        """One phase, in which some say nothing."""
        server, self.prompts = self.server, self.server.prompts()
        for client, prompt in self.prompts.items():
            device = self.devices[client]
            if client in silent:
                continue
            if server.phase is Phase.VECTOR:
                self.masked[client] = content = self.plain[client].copy().view(np.uint8)
                device.mask(prompt, content, self.words)
                server.add(client, content)
            else:
                assert server.take(
                    client, (device.share if server.phase is Phase.SHARES else device.reveal)(prompt)
                )
        return server.finish().view(np.uint32) if server.phase is Phase.UNMASKING else server.advance()

    def up_to(self, phase):
        while self.server.phase < phase:
            self.play()
        return self.devices["c0"], self.server.prompts()["c0"]


@pytest.mark.parametrize("size", [10, 100])
@pytest.mark.parametrize("shares", [(3, 0, 0), (0, 3, 0), (0, 0, 3), (1, 1, 1)], ids=str)
def test_the_sum_is_exact_when_three_in_ten_drop_out(size, shares):
    attempt = Attempt(size)
    order = iter(random.Random(0).sample(list(attempt.devices), size))
    gone = [[next(order) for _ in range(share * size // 10)] for share in shares]
    total = [attempt.play(silent) for silent in gone][-1]

    survivors = sorted(set(attempt.devices).difference(*gone[:2]))
    assert attempt.server.survivors == survivors
    np.testing.assert_array_equal(total, sum(attempt.plain[client] for client in survivors))


@pytest.mark.parametrize("phase", range(3))
def test_below_the_threshold_the_attempt_fails(phase):
    attempt = Attempt(10)
    for _ in range(phase):
        attempt.play()
    with pytest.raises(Abort, match="only 6 of 10"):
        attempt.play(["c0", "c1", "c2", "c3"])
    assert attempt.server.phase == phase + 1  # so before the last phase, no share was asked for


def test_what_the_server_receives_from_one_device_looks_uniform():
    def chances(content):
        counts = np.bincount(content, minlength=256)
        return stats.chisquare(counts).pvalue, stats.kstest(content.view(np.uint32) / 2**32, "uniform").pvalue

    first, second = Attempt(3, words=50_000), Attempt(3, words=50_000)
    for attempt in first, second:
        attempt.up_to(Phase.UNMASKING)
    masked = first.masked["c0"]
    difference = (masked.view(np.uint32) - second.masked["c0"].view(np.uint32)).view(np.uint8)

    assert max(chances(first.plain["c0"].view(np.uint8))) < 1e-9
    assert min(*chances(masked), *chances(difference)) > 1e-9  # the second, since each attempt has fresh keys
    assert abs(np.corrcoef(masked.view(np.uint32), first.plain["c0"])[0, 1]) < 6.5 / np.sqrt(50_000)


def test_a_device_gives_one_kind_of_share_for_a_peer_and_only_once():
    attempt = Attempt(4)
    attempt.play()
    attempt.play(silent=["c3"])
    prompts = attempt.server.prompts()
    answers = {prompt.seat: attempt.devices[client].reveal(prompt) for client, prompt in prompts.items()}

    for client, prompt in attempt.prompts.items():
        secret, device = (
            shamir.combine({h: a[prompt.seat] for h, a in answers.items()}),
            attempt.devices[client],
        )
        assert secret == (device._pairing.secret if client == "c3" else device._seed)
    with pytest.raises(Abort, match="out of turn"):
        attempt.devices["c0"].reveal(replace(prompts["c0"], items=dict.fromkeys(range(4), b"")))


@pytest.mark.parametrize("phase", [Phase.SHARES, Phase.VECTOR, Phase.UNMASKING])
def test_a_device_holds_to_its_own_minimum_at_every_phase(phase):
    attempt = Attempt(9 if phase is Phase.SHARES else 10, least=10)
    with pytest.raises(Abort, match="9 clients, and --min-cohort is 10"):
        for number in Phase.SHARES, Phase.VECTOR, Phase.UNMASKING:
            attempt.play(["c9"] * (number == phase - 1))


@pytest.mark.parametrize(
    ("left", "complaint"), [(2, "too many devices"), (7, "counts devices that have dropped")]
)
def test_a_device_counts_the_survivors_itself(left, complaint):
    device, prompt = Attempt(10).up_to(Phase.UNMASKING)
    with pytest.raises(Abort, match=complaint):
        device.reveal(replace(prompt, items=dict(list(prompt.items.items())[:left])))


def test_a_claimed_cohort_costs_a_device_no_more_than_the_keys_that_came():
    """With these tolerances, the graph of so many would take hours to find, and its seats all memory."""
    _, prompt = Attempt(10).up_to(Phase.SHARES)
    with pytest.raises(Abort, match="other neighbours"):
        Masker(Masking(16, 0.5, 0.499), 2).share(replace(prompt, clients=2**32 - 1))


def test_altered_shares_are_noticed_by_a_device_and_by_the_server():
    attempt = Attempt(3)
    device, prompt = attempt.up_to(Phase.VECTOR)
    with pytest.raises(Abort, match="altered"):
        device.mask(
            replace(prompt, items={s: v[::-1] for s, v in prompt.items.items()}), np.zeros(4, np.uint8), 1
        )

    attempt = Attempt(3)
    device, prompt = attempt.up_to(Phase.UNMASKING)
    attempt.server.take("c0", {seat: bytes(len(share)) for seat, share in device.reveal(prompt).items()})
    with pytest.raises(Abort, match="false share"):
        attempt.play(silent=["c0"])


def test_a_late_vector_stays_out_of_the_sum():
    attempt = Attempt(3)
    attempt.play()
    attempt.play(silent=["c2"])
    attempt.server.add("c2", np.ones(4 * WORDS, np.uint8))
    np.testing.assert_array_equal(attempt.play(), attempt.plain["c0"] + attempt.plain["c1"])


def test_the_simulated_traffic_is_the_real_one():
    attempt = Attempt(2)  # where every share is needed
    for _ in range(3):
        attempt.play()
    up, down = traffic(attempt.server.graph)
    assert (attempt.server.bytes_up, attempt.server.bytes_down) == (2 * (up + 4 * WORDS), 2 * down)


def test_keys_that_would_fix_a_secret_are_unusable():
    keys = Masker(MASKING, 2).keys
    assert are_usable(keys)
    assert not any(
        map(are_usable, [b"", keys[:-1], bytes(32) + keys[32:], keys[:32] + bytes(32) + keys[64:]])
    )
