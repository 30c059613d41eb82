"""The server's side of one attempt. Its caller decides how long each phase waits."""

import secrets
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from fedort.core.arrays import Array
from fedort.rounds.messages import Masking
from fedort.secure_aggregation import ciphers, shamir
from fedort.secure_aggregation.ciphers import KeyPair
from fedort.secure_aggregation.graph import design
from fedort.secure_aggregation.phases import KEY_BYTES, KEYS_BYTES, SEALED_BYTES, Abort, Items, Phase, Prompt

_PROBE = KeyPair(bytes(KEY_BYTES))


def are_usable(keys: bytes) -> bool:
    """Whether a device's keys are well formed. A bad one would make all its neighbours give up."""
    try:
        for at in 0, KEY_BYTES:
            _PROBE.agree(keys[at : at + KEY_BYTES], "probe")
    except ValueError:
        return False
    return len(keys) == KEYS_BYTES


class Unmasker:
    """Sums masked vectors and removes their masks, starting from the cohort's keys.

    `least` gives the smallest sum that each client may be part of. Call `take` or `add` for each answer and
    `lose` for each drop-out, and `advance` when nobody is `awaited`.
    """

    def __init__(
        self, keys: Mapping[str, bytes], masking: Masking, least: Mapping[str, int], narrow: int, nbytes: int
    ) -> None:
        self._clients = sorted(keys)
        secrets.SystemRandom().shuffle(self._clients)
        self._seats = {client: seat for seat, client in enumerate(self._clients)}
        self._keys = [keys[client] for client in self._clients]
        self.graph = design(len(keys), masking.max_dropout, masking.max_colluding)
        self._least, self._narrow = [least[client] for client in self._clients], narrow
        self.phase = Phase.SHARES
        self.awaited = set(keys)
        self.bytes_up, self.bytes_down = len(keys) * KEYS_BYTES, 0
        self._present = set(self._seats.values())  # those who got through the phase before this one
        self._answered: set[int] = set()
        self._lost: set[str] = set()
        self._mail: dict[int, dict[int, bytes]] = defaultdict(dict)  # by receiver, and then by sender
        self._sharers: set[int] = set()
        self._shares: dict[int, dict[int, bytes]] = {}  # by owner, and then by holder
        self._lacking: set[int] = set()  # the owners of secrets that are still short of the threshold
        self._total = np.zeros(nbytes, np.uint8)

    @property
    def survivors(self) -> list[str]:
        """The clients whose vectors are in the sum, once unmasking has begun."""
        return sorted(self._clients[seat] for seat in self._present)

    def prompts(self) -> dict[str, Prompt]:
        """Each remaining client's prompt for the current phase. Call it once in each phase."""
        prompts = {self._clients[seat]: self._prompt(seat) for seat in self._present}
        self.bytes_down += sum(len(item) for prompt in prompts.values() for item in prompt.items.values())
        return prompts

    def take(self, client: str, items: Items) -> bool:
        """Take a device's sealed or revealed shares. Returns False if they are malformed."""
        if client not in self.awaited:
            return True
        seat, sealing = self._seats[client], self.phase is Phase.SHARES
        expected = self.graph.neighbours(seat) if sealing else self.graph.holders(seat) & self._sharers
        size = SEALED_BYTES if sealing else shamir.SHARE_BYTES
        if items.keys() != expected or any(len(item) != size for item in items.values()):
            self.lose(client)
            return False
        self._note(client, size * len(items))
        for other, item in items.items():
            if sealing:
                self._mail[other][seat] = item
            elif other in self._lacking:
                self._shares[other][seat] = item
                if len(self._shares[other]) == self.graph.threshold:
                    self._lacking.remove(other)
        if not sealing and not self._lacking:
            self.awaited = set()  # the others' shares would add nothing
        return True

    def add(self, client: str, masked: Array) -> None:
        """Add a masked vector. One that comes during unmasking is left out: its masks may be known."""
        if self.phase is Phase.VECTOR and client in self.awaited:
            self._note(client, len(masked))
            ciphers.add_words(self._total, masked, self._narrow)

    def lose(self, client: str) -> None:
        self._lost.add(client)
        self.awaited.discard(client)

    def advance(self) -> None:
        """Start the next phase with those who have answered, or raise Abort.

        Unmasking begins only if it can succeed, and if the sum hides every survivor as well as it asked.
        """
        present, graph = self._answered, self.graph
        stayed, least = len(present), max(graph.least, min(self._least))
        while self.phase is Phase.SHARES and (wary := {s for s in present if self._least[s] > len(present)}):
            present -= wary
        if self.phase is Phase.VECTOR:  # their vectors are in the sum by now
            least = max([least, *(self._least[seat] for seat in present)])
        if len(present) < least:
            wanted = max(self._least) if stayed >= graph.least else 0
            why = (
                f"a --min-cohort or round.min_clients asks for {wanted}"
                if wanted
                else f"it needs {graph.least}"
            )
            raise Abort(f"only {stayed} of {graph.size} clients stayed, and {why}")
        if self.phase is Phase.SHARES:
            self._sharers = present
        else:
            self._lacking = {owner for owner in self._sharers if graph.holders(owner) & present}
            self._shares = {owner: {} for owner in self._lacking}
            if not graph.connects(present) or any(
                len(graph.holders(owner) & present) < graph.threshold for owner in self._lacking
            ):
                raise Abort("too many neighbours of one client dropped out")
        self.phase, self._present, self._answered = Phase(self.phase + 1), present, set()
        self.awaited = {self._clients[seat] for seat in present} - self._lost

    def finish(self) -> Array:
        """Remove the masks, and return the sum of the survivors' bytes."""
        if self._lacking:
            raise Abort(
                f"only {len(self._answered)} of {len(self._present)} clients stayed to unmask the sum"
            )
        for owner, shares in self._shares.items():
            ciphers.apply_masks(
                self._total, self._narrow, self._cancelling_masks(owner, shamir.combine(shares))
            )
        return self._total

    def _prompt(self, seat: int) -> Prompt:
        neighbours = self.graph.neighbours(seat) & self._present
        if self.phase is Phase.SHARES:
            items = {peer: self._keys[peer][: 2 * KEY_BYTES] for peer in neighbours}
        else:  # the items are empty in the last phase, since the shares have been delivered
            items = {peer: self._mail[seat].pop(peer, b"") for peer in neighbours}
        return Prompt(self.phase, seat, len(self._present), items)

    def _note(self, client: str, nbytes: int) -> None:
        self.awaited.remove(client)
        self._answered.add(self._seats[client])
        self.bytes_up += nbytes

    def _cancelling_masks(self, owner: int, secret: bytes) -> Iterator[tuple[bytes, bool]]:
        """The masks that cancel a survivor's own, or those that survivors share with a drop-out."""
        keys = self._keys[owner]
        survived = owner in self._present
        if survived and ciphers.commitment(secret) == keys[2 * KEY_BYTES :]:
            yield secret, False
        elif not survived and (pair := KeyPair(secret)).public == keys[KEY_BYTES : 2 * KEY_BYTES]:
            for peer in self.graph.neighbours(owner) & self._present:
                yield pair.agree(self._keys[peer][KEY_BYTES : 2 * KEY_BYTES], "mask"), owner < peer
        else:
            raise Abort("some device gave a false share")
