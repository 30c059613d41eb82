"""`Server`, which runs an experiment with real devices over gRPC."""

import asyncio
import logging
import resource
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import AsyncExitStack, ExitStack, closing, suppress
from pathlib import Path
from typing import Any, Self

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from fedort.algorithms.algorithm import Algorithm
from fedort.config.experiment import ExperimentLike, PathLike
from fedort.core import open_files
from fedort.core.arguments import checked
from fedort.core.errors import FedortError, InputError
from fedort.data.sources import Source
from fedort.engine.compute import Compute
from fedort.preparation.given import Model
from fedort.rounds.messages import Metrics
from fedort.run.callbacks import Callback, OnRound
from fedort.run.driver import Clients, Driver
from fedort.run.given import join
from fedort.run.plan import Hooks, Plan, make_plan
from fedort.run.writer import Writer
from fedort.server.admission import Admission
from fedort.server.dispatcher import Dispatcher
from fedort.server.monitor import Monitor
from fedort.server.rpc import add_service, bound_server
from fedort.server.secure import amend_task, check_settings
from fedort.server.service import Service
from fedort.server.status.facts import Facts, gather
from fedort.server.status.server import StatusServer, status_address
from fedort.store.journal import Journal, open_journal
from fedort.store.run import Run, read_metrics
from fedort.strategies import Strategy
from fedort.wire.address import Address
from fedort.wire.credentials import Credential
from fedort.wire.protocol import SERVICE

log = logging.getLogger(__name__)

_WIND_DOWN_SECONDS = 5.0
_OWN_FILES = 32  # that the server has open without any client
# A server ignores the first two, and an operator may need to tune the others between restarts.
_FREE_KEYS = ("fleet", "data.partition", "round.min_clients", "round.over_select", "round.deadline")
_DRIVER = Driver("server", check_settings, amend_task, _FREE_KEYS)


@checked
class Server:
    """Runs an experiment with real clients into the folder `output`, or resumes it there.

    Call `run`, or use it as a context manager, which serves in the background. Port 0 takes a free port,
    and `address` then says which. With a `credential`, it speaks TLS and serves only enrolled devices.
    `status` is the port, or HOST:PORT, of the status page and the metrics. None or "off" serves neither.
    A server does not train: `engine` only has it refuse a model that such devices could not train.
    `on_round` is called from another thread with each round's metrics. `model`, `example_input` and `test`
    are as for `simulate`, and a module gets the trained weights when `run` or `wait` returns.
    """

    def __init__(
        self,
        experiment: ExperimentLike,
        output: PathLike,
        *,
        listen: str,
        credential: PathLike | None = None,
        insecure: bool = False,
        status: int | str | None = None,
        engine: str = "auto",
        model: Model | None = None,
        example_input: Any = None,
        test: Source | None = None,
        strategy: Strategy | Algorithm | None = None,
        callbacks: Iterable[Callback] = (),
        on_round: OnRound | None = None,
    ) -> None:
        self._experiment, model_given, examples = join(experiment, model, example_input, test, "Server")
        if not (self._experiment.round.clients or self._experiment.data.clients):
            raise InputError("a server needs round.clients or data.clients, to know how many to wait for")
        if self._experiment.privacy.sampling != "none":
            raise InputError(
                'privacy.sampling = "poisson" is for simulations: real devices choose when to check in, so a '
                "server can claim no amplification"
            )
        self._output = Path(output)
        self._credential = None if credential is None else Credential.load(Path(credential)).check_dates()
        self._address = Address.parse(listen, anywhere=insecure or credential is not None)
        self._status = None if status in (None, "off") else status_address(str(status), insecure)
        self._admission = Admission(self._credential, self._experiment.server.max_calls)
        self._on_round = on_round
        self._hooks = Hooks(
            strategy, tuple(callbacks), self._call_back, Compute(engine), model=model_given, test=examples
        )
        self._listening: Future[tuple[asyncio.AbstractEventLoop, asyncio.Task[None]]] = Future()
        self._outcome: Future[None] = Future()
        self._thread: threading.Thread | None = None
        self._calling_back: threading.Thread | None = None

    @property
    def address(self) -> str:
        """The HOST:PORT that the server listens on."""
        return str(self._address)

    @property
    def status_url(self) -> str | None:
        """The address of the status page, if one is served."""
        return f"http://{self._status}/" if self._status else None

    def run(self) -> Run:
        """Serve until the run is complete."""
        with self:
            return self.wait()

    def start(self) -> None:
        """Prepare the model, and return once clients can connect."""
        if self._thread is not None:
            raise FedortError("a Server starts only once; make another to resume the run")
        _allow_open_files(self._experiment.data.clients or self._experiment.round.clients or 0)
        clients = Clients(self._experiment.data.clients, {}, None)
        with ExitStack() as stack:
            journal = stack.enter_context(open_journal(self._output))
            plan, _ = make_plan(self._experiment, journal, _DRIVER, self._hooks, lambda *_: clients)
            self._thread = threading.Thread(
                target=self._main, args=(plan, journal, stack.pop_all()), name="fedort-server", daemon=True
            )
        self._thread.start()
        self._listening.result()

    def wait(self, timeout: float | None = None) -> Run:
        """Wait until the run is complete or stopped, and return it. Raises what ended it, or TimeoutError."""
        if self._thread is None:
            raise FedortError("the Server has not started; call run, or start before wait")
        self._outcome.result(timeout)
        self._hooks.model.take_result(run := Run(self._output))
        return run

    def stop(self) -> None:
        """Stop serving. Completed rounds are kept, and clients wait for the server to come back."""
        if self._thread is None:
            return
        if self._listening.exception() is None:
            loop, task = self._listening.result()
            with suppress(RuntimeError):  # the loop has closed already
                loop.call_soon_threadsafe(task.cancel)
        if threading.current_thread() is not self._calling_back:  # the server waits for `on_round` to return
            self._thread.join()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _call_back(self, metrics: Metrics) -> None:
        self._calling_back = threading.current_thread()
        self._monitor.note_round(metrics)
        if self._on_round:
            self._on_round(metrics)

    def _main(self, plan: Plan, journal: Journal, stack: ExitStack) -> None:
        try:
            with stack, suppress(asyncio.CancelledError):
                asyncio.run(self._serve(plan, journal))
        except BaseException as error:  # even SystemExit from `on_round`, or `wait` would never return
            if not self._listening.done():
                self._listening.set_exception(error)
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(None)

    async def _serve(self, plan: Plan, journal: Journal) -> None:
        loop = asyncio.get_running_loop()
        async with AsyncExitStack() as stack:
            # Both ports are bound first, so that one in use leaves no run behind.
            server, self._address = bound_server(self._address, self._credential)
            stack.push_async_callback(_wind_down, server, checker := health.aio.HealthServicer())
            page = stack.enter_context(closing(StatusServer(self._status))) if self._status else None
            writer = Writer(plan, journal)
            self._monitor = Monitor(read_metrics(journal.folder))
            dispatcher = Dispatcher(writer, self._monitor)
            stack.callback(dispatcher.manager.close)
            await dispatcher.start()
            service = Service(dispatcher.manager)
            add_service(server, service, self._admission, self._monitor)
            health_pb2_grpc.add_HealthServicer_to_server(checker, server)
            await checker.set(SERVICE.full_name, health_pb2.HealthCheckResponse.SERVING)

            async def look() -> Facts:
                return gather(dispatcher, service)

            await server.start()
            if page:
                self._status = page.address
                page.start(lambda: asyncio.run_coroutine_threadsafe(look(), loop).result(_WIND_DOWN_SECONDS))
                log.info("the status page is at %s", self.status_url)
            log.info(
                "listening on %s for %d clients a round", self.address, dispatcher.collector.schedule.goal
            )
            stack.enter_context(writer.noting_divergence())
            task = asyncio.create_task(_run_to_the_end(dispatcher))  # `stop` cancels this alone
            self._listening.set_result((loop, task))
            await task


async def _run_to_the_end(dispatcher: Dispatcher) -> None:
    try:
        await dispatcher.run()
    except InputError as error:  # a restart would not help, so clients should not wait for one
        await dispatcher.manager.farewell(str(error))
        raise
    await dispatcher.manager.farewell()


async def _wind_down(server: grpc.aio.Server, checker: Any) -> None:
    await checker.enter_graceful_shutdown()
    await server.stop(grace=0.2)
    # gRPC prints a traceback for each call that is still winding down when the loop ends.
    if calls := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(calls, timeout=_WIND_DOWN_SECONDS)


def _allow_open_files(clients: int) -> None:
    """Raise the limit on open files, and warn if it stays too low: gRPC would drop connections silently.

    Each device takes a socket, and a file while it uploads.
    """
    with suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if 0 <= open_files.limit() < (needed := 2 * clients + _OWN_FILES):
        log.warning("%d clients may need %d open files, but %s", clients, needed, open_files.advice())
