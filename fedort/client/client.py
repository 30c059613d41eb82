"""`Client`, the device SDK."""

import hashlib
import logging
import math
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from fedort.client.attendance import Attendance, Setup
from fedort.client.connection import Connection, Outdated
from fedort.client.control import Activity, Control, Stopped
from fedort.client.demands import Demands
from fedort.client.local_data import LocalData
from fedort.client.membership import Membership
from fedort.client.route import Route
from fedort.client.secure import Terms
from fedort.client.state import CacheLost, StateFolder
from fedort.config.settings import TextFormat
from fedort.config.validation import convert
from fedort.core.arguments import checked
from fedort.core.errors import FedortError, InputError
from fedort.core.files import state_folder
from fedort.core.waiting import result_of
from fedort.data.formats.folders import client_id
from fedort.data.sources import Source
from fedort.engine.compute import Compute
from fedort.wire import protocol
from fedort.wire.address import Address
from fedort.wire.job import Job

if TYPE_CHECKING:
    from fedort.engine.predictor import Predictor
    from fedort.wire.renewal import Renewing

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


@checked
class Client:
    """Trains the server's model on local data. docs/devices.md describes each argument.

    The data is a path, arrays, a data frame or a dataset, or a function that gives one of those for each
    round. Call `run`, or use the client as a context manager, which works in the background.
    """

    def __init__(
        self,
        server: str,
        data: Source | Callable[[], Source | None],
        *,
        id: str | None = None,
        credential: PathLike | None = None,
        insecure: bool = False,
        state_dir: PathLike | None = None,
        model: PathLike | None = None,
        engine: str = "auto",
        device: str = "cpu",
        threads: int = 1,
        wait: float | None = None,
        max_bytes: int = 2**32,
        secure_only: bool = False,
        min_cohort: int | None = None,
        eligible: Callable[[], bool] | None = None,
        on_progress: Callable[[Activity], object] | None = None,
        encoding: str | None = None,
        separator: str | None = None,
        decimal: str | None = None,
        sheet: str | int | None = None,
        header: bool | int | None = None,
        columns: Iterable[str] | None = None,
        test: Source | None = None,
        stay: bool = False,
        approve: bool | Callable[[Job], bool] = False,
        max_epsilon: float | None = None,
        max_delta: float = 1e-5,
        local_noise: bool = False,
        budget: float | None = None,
        proxy: str | None = None,
    ) -> None:
        self._route = _route(server, credential, insecure, proxy, state_dir)
        stated = {
            "encoding": encoding,
            "separator": separator,
            "decimal": decimal,
            "sheet": sheet,
            "header": header,
            "columns": columns and list(columns),
        }
        self._read = partial(LocalData, data, convert(stated, TextFormat), test)
        self._stay, self._approve = bool(stay), approve if callable(approve) else bool(approve)
        self._data = None if approve else self._read()  # a bad file is refused now, if it may be read yet
        if enrolled := self._route.name():
            if id not in (None, enrolled):
                log.warning("the id is %s, as in the credential, and not %s", enrolled, id)
            id = enrolled
        elif id is None and isinstance(data, str | os.PathLike):
            id = client_id(Path(data))
        if id is None:
            raise InputError("a client whose data is not a file needs an id")
        self._compute = Compute(engine, device, threads).resolved()
        self._terms = Terms(secure_only, min_cohort)
        self._demands = Demands(max_epsilon, max_delta, local_noise, budget)
        if budget and state_dir is None:
            raise InputError(
                "a budget needs a state_dir (--state-dir), which keeps the ledger from run to run"
            )
        self.id = protocol.check_id(id)
        self._state_dir = None if state_dir is None else Path(state_dir)
        self._model = None if model is None else Path(model)
        self._wait, self._max_bytes = math.inf if stay and wait is None else wait, max_bytes
        self._control = Control(eligible, on_progress)
        self._connection: Connection | None = None
        self._background: tuple[threading.Thread, Future[bool]] | None = None
        self._loaded: tuple[object, Predictor] | None = None

    def run(self) -> bool:
        """Take part until the run is complete (True), or until `stop` is called (False).

        A client that stays goes on to the next run, so only `stop` ends it.
        """
        try:
            return self._take_part()
        finally:
            self._control.stopping.clear()  # not before, or a `stop` just ahead of this call would be lost

    def start(self) -> None:
        """Take part in the background."""
        if self._background and self._background[0].is_alive():
            raise FedortError("the Client is running already")
        outcome: Future[bool] = Future()

        def main() -> None:
            try:
                outcome.set_result(self._take_part())
            except BaseException as error:
                log.error("%s: %s", self.id, error)  # nobody may be waiting
                outcome.set_exception(error)

        self._control.stopping.clear()
        self._background = threading.Thread(target=main, name="fedort-client", daemon=True), outcome
        self._background[0].start()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the background client, and return or raise what `run` would have, or TimeoutError."""
        if self._background is None:
            raise FedortError("the Client has not started; call run, or start before wait")
        return result_of(self._background[1], timeout)

    def stop(self) -> None:
        """Give up any task after the step under way, and leave. Any thread may call this."""
        self._control.stopping.set()
        if connection := self._connection:
            connection.close()
        if self._background and self._background[0] is not threading.current_thread():
            self._background[0].join()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def predictor(self) -> "Predictor":
        """The newest model that has reached this device. It needs no server, and is cheap to ask for."""
        from fedort.engine.predictor import Predictor

        if self._model is None:
            raise InputError("the Client keeps no model; make it with model=PATH")
        if not self._model.exists():
            raise FedortError(f"{self._model}: no model has come from the server yet")
        status = self._model.stat()
        stamp = status.st_ino, status.st_mtime_ns
        if self._loaded is None or self._loaded[0] != stamp:
            self._loaded = (
                stamp,
                Predictor(self._model, provider=self._compute.device, threads=self._compute.threads),
            )
        return self._loaded[1]

    def check(self) -> str:
        """Test the data against the server's model and schema, and say what was read.

        It takes no part in the run, and sends nothing of the data.
        """
        with closing(StateFolder(None)) as state, closing(self._connect(Control())) as connection:
            while True:
                with suppress(Outdated, CacheLost), state.watching_cache():
                    if not (description := connection.describe()).files:
                        raise FedortError(f"the server at {connection.address} has no job to check against")
                    data = self._open_data()
                    bundle = state.fetch_bundle(
                        connection, description, self._compute, self._max_bytes, for_export=False
                    )
                    data.use_format(protocol.decode_format(description.format_json))
                    return data.check(
                        bundle.completed(protocol.decode_schema(description.schema_json)), bundle
                    )

    def _connect(self, control: Control) -> Connection:
        return Connection(self._route, self.id, self._wait, control)

    def _open_data(self) -> LocalData:
        """The data for a run. Each of a staying client's runs reads it again, since it may have changed."""
        data = self._data if self._data and not self._stay else self._read()
        self._data = None if self._stay else data
        return data

    def _take_part(self) -> bool:
        self._connection = self._connect(self._control)
        setup = Setup(self.id, self._open_data, self._compute, self._model, self._max_bytes, self._stay)
        name = hashlib.sha256(f"{self._route.address}/{self.id}".encode()).hexdigest()[:16]
        default = state_folder() / "clients" / name if self._stay or self._approve is True else None
        with (
            closing(self._connection) as connection,
            closing(StateFolder(self._state_dir, default)) as state,
            state.locked(connection.instance) as earlier,
            suppress(Stopped),
        ):
            membership = Membership(self.id, connection, state, self._terms, self._demands, self._approve)
            Attendance(setup, connection, state, membership, earlier).run()
            return True
        return False


def _route(
    server: str, credential: PathLike | None, insecure: bool, proxy: str | None, state_dir: PathLike | None
) -> Route:
    if not server.strip().lower().startswith(("http://", "https://")):
        address = Address.parse(server, anywhere=insecure or credential is not None)
        return Route(address, None if credential is None else _load(Path(credential)), proxy)
    if credential is not None:
        raise InputError(
            "a credential goes with the server's HOST:PORT, and a web address takes an invitation"
        )
    from fedort.client.web_route import WebRoute

    return WebRoute.to(server.strip(), proxy, insecure, Path(state_dir or state_folder(), "keys"))


def _load(path: Path) -> "Renewing":
    from fedort.wire.credentials import Credential  # other clients need not import cryptography
    from fedort.wire.renewal import Renewing

    return Renewing(Credential.load(path))
