"""The part of a server that outlasts its runs: its event loop, its ports and its credential."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from concurrent.futures import Future
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing, suppress
from pathlib import Path

from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from fedort.config.experiment import PathLike
from fedort.core.system import system
from fedort.core.waiting import result_of
from fedort.run.plan import Plan
from fedort.server.admission import Admission
from fedort.server.overload import IdleSelector, Load
from fedort.server.rpc import add_service, bound_server
from fedort.server.served_run import ServedRun
from fedort.server.status.facts import Facts, after_the_end, gather, without_a_run
from fedort.server.status.server import StatusServer, status_address
from fedort.server.switchboard import Switchboard
from fedort.server.web.settings import WebSettings
from fedort.store.journal import Journal
from fedort.wire.address import Address
from fedort.wire.credentials import Credential
from fedort.wire.protocol import SERVICE
from fedort.wire.renewal import Renewing

log = logging.getLogger(__name__)

_WIND_DOWN_SECONDS = 5.0
_RENEWAL_SECONDS = 1.0
_OWN_FILES = 32  # that the server has open without any client


class Host:
    """Runs a server's `work` in the background, with its ports bound. The work calls `open` and `serving`."""

    board: Switchboard

    def __init__(
        self,
        listen: str,
        credential: PathLike | None,
        insecure: bool,
        status: int | str | None,
        web: str | None = None,
        web_origins: Iterable[str] = (),
        web_certificate: PathLike | None = None,
    ) -> None:
        loaded = None if credential is None else Credential.load(Path(credential)).check_dates()
        self.address = Address.parse(listen, anywhere=insecure or loaded is not None)
        self.status = None if status in (None, "off") else status_address(str(status), insecure)
        certificate = None if web_certificate is None else Path(web_certificate)
        self.web = WebSettings.checked(web, web_origins, certificate, loaded, insecure)
        self.admission, self._credential = Admission(loaded), Renewing(loaded) if loaded else None
        self._since = time.time()
        self.outcome: Future[None] = Future()
        self.thread: threading.Thread | None = None
        self.more_facts: Callable[[], Facts] = dict  # for the status page
        self._listening: Future[tuple[asyncio.AbstractEventLoop, asyncio.Task[None]]] = Future()
        self._run: ServedRun | None = None
        self._last_facts = without_a_run()
        self._start_web: Callable[[], None] | None = None

    def start(self, work: Callable[[], Awaitable[None]], held: ExitStack) -> None:
        """Return once clients can connect. What is `held` is closed after the work and all its threads."""
        self.thread = threading.Thread(
            target=self._main, args=(work, held), name="fedort-server", daemon=True
        )
        self.thread.start()
        result_of(self._listening)

    def interrupt(self) -> None:
        """Cancel the work. Any thread may call this."""
        if self._listening.exception() is None:
            loop, task = self._listening.result()
            with suppress(RuntimeError):  # the loop has closed already
                loop.call_soon_threadsafe(task.cancel)

    def open_run(self, plan: Plan, journal: Journal) -> ServedRun:
        return ServedRun(plan, journal, self.admission.expiries, self._since)

    async def open(self, purpose: str) -> None:
        """Begin to answer calls."""
        await self._checker.set(SERVICE.full_name, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()
        loop = asyncio.get_running_loop()
        if self._page:
            self.status = self._page.address
            self._page.start(loop, self._facts, lambda: self.board.load.is_overloaded)
            log.info("the status page is at http://%s/", self.status)
        if self._start_web and self.web:
            self._start_web()
            log.info("browsers join at %s", self.web.url)
        log.info("listening on %s for %s", self.address, purpose)
        self._listening.set_result((loop, self._task))

    @asynccontextmanager
    async def serving(self, run: ServedRun) -> AsyncIterator[None]:
        """Send calls to this run. Afterwards the status page shows how it ended."""
        experiment, ending = run.writer.plan.experiment, None
        _allow_open_files(experiment.data.clients or experiment.round.clients or 0)
        try:
            async with run.opened():
                self._run, self.board.service = run, run.service
                try:
                    yield
                finally:
                    self.board.service = None
        except BaseException as error:
            ending = error
            raise
        finally:
            self._run, self._last_facts = None, after_the_end(run, ending)

    def _facts(self) -> Facts:
        facts = gather(self._run) if self._run else self._last_facts
        expiry = self._credential and self._credential.latest.expiry.timestamp()
        return facts | {"overloaded": self.board.load.is_overloaded, "expiry": expiry} | self.more_facts()

    def _main(self, work: Callable[[], Awaitable[None]], held: ExitStack) -> None:
        selector = IdleSelector()
        try:
            with (
                held,
                suppress(asyncio.CancelledError),
                asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner,
            ):
                self.board = Switchboard(self.admission, Load(selector))
                runner.run(self._serve(work))
        except BaseException as error:  # even SystemExit from `on_round`, or `wait` would never return
            if not self._listening.done():
                self._listening.set_exception(error)
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result(None)

    async def _serve(self, work: Callable[[], Awaitable[None]]) -> None:
        async with AsyncExitStack() as stack:
            # All ports are bound first, so that one in use leaves no run behind.
            self._server, self.address = bound_server(self.address, self._credential)
            self._checker = health.aio.HealthServicer()
            stack.push_async_callback(self._wind_down)
            self._page = stack.enter_context(closing(StatusServer(self.status))) if self.status else None
            if self._page:
                stack.push_async_callback(self._page.say_last)
            if self.web:
                from fedort.server.web.listener import Listener

                listener = Listener(self.web, self.board, self._credential)
                stack.push_async_callback(listener.close)
                self._start_web = listener.start
            add_service(self._server, self.board)
            health_pb2_grpc.add_HealthServicer_to_server(self._checker, self._server)
            if self._credential:
                stack.callback(asyncio.create_task(_follow(self._credential)).cancel)
            self._task = asyncio.ensure_future(work())  # `interrupt` cancels this alone
            await self._task

    async def _wind_down(self) -> None:
        await self._checker.enter_graceful_shutdown()
        await self._server.stop(grace=0.2)
        # gRPC prints a traceback for each call that is still winding down when the loop ends.
        if calls := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(calls, timeout=_WIND_DOWN_SECONDS)


async def _follow(credential: Renewing) -> None:
    while True:
        credential.current()
        await asyncio.sleep(_RENEWAL_SECONDS)


def _allow_open_files(clients: int) -> None:
    """Raise the limit on open files, and warn if it stays too low: gRPC would drop connections silently.

    Each device takes a socket, and a file while it uploads.
    """
    system.raise_open_file_limit()
    if 0 <= system.open_file_limit() < (needed := 2 * clients + _OWN_FILES):
        log.warning("%d clients may need %d open files, but %s", clients, needed, system.open_file_advice())
