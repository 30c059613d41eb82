"""A device's side of one attempt. Its secrets are made for that attempt, and never leave memory."""

import secrets

from cryptography.exceptions import InvalidTag

from fedort.core.arrays import Array
from fedort.rounds.messages import Masking
from fedort.secure_aggregation import ciphers, shamir
from fedort.secure_aggregation.ciphers import KeyPair
from fedort.secure_aggregation.graph import design
from fedort.secure_aggregation.phases import KEY_BYTES, Abort, Items, Phase, Prompt
from fedort.secure_aggregation.shamir import SHARE_BYTES


class Masker:
    """Masks one device's update. Call `share`, `mask` and `reveal` once each, in that order.

    Each raises Abort if the server misbehaves, or if the sum would be of fewer than `least` clients.
    """

    def __init__(self, masking: Masking, least: int) -> None:
        self._masking, self._least = masking, least
        self._seed = secrets.token_bytes(KEY_BYTES)
        self._sealing, self._pairing = (KeyPair(secrets.token_bytes(KEY_BYTES)) for _ in range(2))
        self._phase = Phase.KEYS
        self.keys = self._sealing.public + self._pairing.public + ciphers.commitment(self._seed)

    def share(self, prompt: Prompt) -> Items:
        """Split both secrets, and return each neighbour's shares, encrypted for it alone."""
        self._enter(Phase.SHARES, prompt)
        self._seat, self._keys = seat, keys = prompt.seat, prompt.items
        # The keys bound the work, since the server could claim a cohort of any size.
        masking, degree = self._masking, len(keys)
        self._graph = graph = design(prompt.clients, masking.max_dropout, masking.max_colluding, degree)
        if seat >= graph.size or degree != graph.degree or keys.keys() != graph.neighbours(seat):
            raise Abort("the server named other neighbours than the graph has")
        seeds, pairings = (
            shamir.split(secret, graph.holders(seat), graph.threshold)
            for secret in (self._seed, self._pairing.secret)
        )
        self._held = {seat: seeds[seat] + pairings[seat]}
        return {peer: ciphers.seal(self._channel(seat, peer), seeds[peer] + pairings[peer]) for peer in keys}

    def mask(self, prompt: Prompt, content: Array, narrow: int) -> None:
        """Mask the bytes in place, against the neighbours whose shares came."""
        self._enter(Phase.VECTOR, prompt)
        self._check_enough(prompt, self._keys)
        try:
            for peer, sealed in prompt.items.items():
                self._held[peer] = ciphers.unseal(self._channel(peer, self._seat), sealed)
        except InvalidTag:
            raise Abort("a neighbour's shares were altered on the way") from None
        pairs = [
            (_agree(self._pairing, self._keys[p][KEY_BYTES:], "mask"), self._seat < p) for p in prompt.items
        ]
        ciphers.apply_masks(content, narrow, [(self._seed, True), *pairs])

    def reveal(self, prompt: Prompt) -> Items:
        """Return a share of each survivor's seed, and of each drop-out's key. Forget the others."""
        self._enter(Phase.UNMASKING, prompt)
        self._check_enough(prompt, self._held)
        held, self._held = self._held, {}
        survivors = {self._seat, *prompt.items}
        return {
            seat: shares[:SHARE_BYTES] if seat in survivors else shares[SHARE_BYTES:]
            for seat, shares in held.items()
        }

    def _enter(self, phase: Phase, prompt: Prompt) -> None:
        if not prompt.phase == phase == self._phase + 1:
            raise Abort("the server asked for a step out of turn")
        self._phase = phase
        if prompt.clients < self._least:
            raise Abort(f"the sum would be of {prompt.clients} clients, and --min-cohort is {self._least}")

    def _check_enough(self, prompt: Prompt, known: Items) -> None:
        graph, present = self._graph, len(prompt.items)
        if self._seat in prompt.items or not prompt.items.keys() <= known.keys():
            raise Abort("the server named a device that is no neighbour")
        if present + 1 < graph.threshold or prompt.clients < graph.least:
            raise Abort("too many devices have dropped out")
        if prompt.clients > graph.size - (graph.degree - present):
            raise Abort("the server counts devices that have dropped out")

    def _channel(self, sender: int, receiver: int) -> bytes:
        peer = receiver if sender == self._seat else sender
        return _agree(self._sealing, self._keys[peer][:KEY_BYTES], f"shares {sender} {receiver}")


def _agree(own: KeyPair, public: bytes, purpose: str) -> bytes:
    try:
        return own.agree(public, purpose)
    except ValueError:
        raise Abort("a neighbour's key is unusable") from None
