"""What a device keeps between rounds: personal parameters, an algorithm's variables and residuals."""

import logging

from fedort.rounds.messages import State
from fedort.store.checksums import DamagedError
from fedort.store.client_states import ClientStates
from fedort.wire import federation_pb2 as pb

log = logging.getLogger(__name__)

_MOST_STATES = 1000


class KeptState:
    """Reads and writes a device's states, by run. The server says in which round it last counted one."""

    def __init__(self, states: ClientStates, client: str) -> None:
        self._states, self._client = states, client
        self._warned: tuple[str, int] | None = None

    def read(self, offer: pb.Lease | pb.Model, next_round: int) -> State:
        """The state that the server last counted. If that is too old to be kept, the newest is used."""
        states, owner, counted = self._states, self._owner(offer), offer.counted_round
        rounds, home = states.rounds(owner), states.home(owner)
        # A state that another was built on had counted, so a server that does not know of it has gone back.
        has_gone_back = max(rounds[:-1], default=0) > counted or max(rounds, default=0) > next_round
        try:
            if has_gone_back:
                source = counted if counted in rounds else rounds[-1]
                if source != counted:
                    states.add(owner, counted, states.read_round(owner, source))
                what = (
                    "goes back with it"
                    if source == counted
                    else f"keeps what it had learned by round {source}"
                )
                self._warn(offer, f"the server has gone back to an earlier round, and this device {what}")
            elif counted and not home.exists():
                states.add(owner, counted, {})
                self._warn(offer, f"its state of round {counted} is not in {home}, so it starts afresh")
            return states.read(owner, counted, counted)
        except DamagedError as fault:
            raise DamagedError(f"{fault}. Restore it, or delete {home} to start this device afresh") from None

    def write(self, lease: pb.Lease, number: int, state: State) -> None:
        owner = self._owner(lease)
        if not (lease.counted_round or self._states.rounds(owner)):  # so that a run can go back to its start
            self._states.add(owner, 0, {})
        self._states.write(owner, number, state, lease.counted_round, min(lease.keep_states, _MOST_STATES))

    def _owner(self, offer: pb.Lease | pb.Model) -> str:
        return f"{offer.run_id}/{self._client}"

    def _warn(self, offer: pb.Lease | pb.Model, message: str) -> None:
        if self._warned != (occasion := (offer.run_id, offer.counted_round)):
            log.warning("%s: %s", self._client, message)
            self._warned = occasion
