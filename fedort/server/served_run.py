"""One run while it is being served, with all that lasts for just as long."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager

from fedort.config.experiment import Experiment
from fedort.core.errors import InputError, listing
from fedort.privacy.guarantee import unprotected_scores
from fedort.run.driver import Clients, Driver
from fedort.run.plan import Hooks, Plan, make_plan
from fedort.run.writer import Writer
from fedort.server.curves import Curves
from fedort.server.dispatcher import Dispatcher
from fedort.server.monitor import Monitor
from fedort.server.secure import amend_job, amend_task, check_settings, would_expose_on_repeating
from fedort.server.service import Service
from fedort.store.journal import Journal
from fedort.store.requests import Request, Requests
from fedort.store.run import read_metrics
from fedort.wire.job import Job
from fedort.wire.renewal import DAY_SECONDS, NOTICE

log = logging.getLogger(__name__)

# A server ignores the first two, and an operator may need to tune the others between restarts.
_FREE_KEYS = ("fleet", "data.partition", "round.min_clients", "round.over_select", "round.deadline")
_DRIVER = Driver("server", check_settings, amend_task, _FREE_KEYS, is_steered=True)


def check_servable(experiment: Experiment) -> None:
    """Refuse what only a simulation can do."""
    if not (experiment.round.clients or experiment.data.clients):
        raise InputError("a server needs round.clients or data.clients, to know how many to wait for")
    if experiment.privacy.sampling != "none":
        raise InputError(
            'privacy.sampling = "poisson" is for simulations: real devices choose when to check in, so a '
            "server can claim no amplification"
        )
    for key in unprotected_scores(experiment):
        raise InputError(
            f"differential privacy does not go with {key} on a server, which would release the clients' "
            "scores without noise; evaluate on data.test, or in a simulation"
        )


def plan_for_devices(experiment: Experiment, journal: Journal, hooks: Hooks) -> Plan:
    clients = Clients(experiment.data.clients, {}, None)
    return make_plan(experiment, journal, _DRIVER, hooks, lambda *_: clients)[0]


class ServedRun:
    """A run's writer, dispatcher and service. Making it reads and writes the run's folder.

    `expiries` says when each device's credential ends, and `since` when the server started.
    """

    def __init__(self, plan: Plan, journal: Journal, expiries: Mapping[str, float], since: float) -> None:
        if journal.header and journal.header.copied and would_expose_on_repeating(plan):
            log.warning("the first server may have summed from this backup's weights, so a round is skipped")
            Requests(journal.folder).post(Request(skip_round=True))
        self.writer, self._expiries = Writer(plan, journal), expiries
        self.monitor, self.curves = Monitor.resumed(journal, since), Curves(read_metrics(journal.folder))
        self.dispatcher = Dispatcher(self.writer, self.monitor)
        self.manager = self.dispatcher.manager
        self.service = Service(self.manager, _job(self.writer))
        self._warned: dict[str, float] = {}  # when each site's expiry was last logged

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """Get ready for calls, and keep the history saved meanwhile."""
        loop, ending = asyncio.get_running_loop(), asyncio.Event()
        self.writer.on_record = lambda metrics: loop.call_soon_threadsafe(self.curves.add, metrics)
        saving = loop.create_task(self.monitor.keep_saving(self.writer.journal.folder, ending, self._refresh))
        watching = loop.create_task(self.dispatcher.watch_lag())
        try:
            with self.writer.noting_divergence():
                await self.dispatcher.start()
                yield
        finally:
            watching.cancel()
            self.manager.close()
            ending.set()
            await asyncio.shield(saving)

    async def run(self, is_wanted: Callable[[], bool] = lambda: True) -> bool:
        """Serve until the run is complete (True) and the clients know, or is no longer wanted (False)."""
        try:
            is_complete = await self.dispatcher.run(is_wanted)
        except InputError as error:  # a restart would not help, so clients should not wait for one
            await self.manager.farewell(str(error))
            raise
        if is_complete:
            await self.manager.farewell()
        return is_complete

    def _refresh(self) -> None:
        """Bring the sites' records up to date, and warn of credentials that will soon expire."""
        now, ending = time.time(), list[str]()
        for client in self.manager.roster.clients():
            self.manager.note_heard(client)
            if expiry := self._expiries.get(client):
                self.monitor.site(client).expiry = expiry
                if expiry - now < NOTICE.total_seconds() and now - self._warned.get(client, 0) > DAY_SECONDS:
                    self._warned[client] = now
                    ending.append(f"{client} on {time.strftime('%Y-%m-%d', time.gmtime(expiry))}")
        if ending:
            log.warning("credentials expire soon: %s. See fedort enroll --renew", listing(ending))


def _job(writer: Writer) -> Job:
    """The terms that devices are told."""
    plan, experiment = writer.plan, writer.plan.experiment
    privacy, spent = (
        experiment.privacy,
        plan.mechanism.planned_epsilon(writer.rounds) if plan.mechanism else math.inf,
    )
    job = Job(
        id=plan.run_id,
        name=writer.journal.folder.absolute().name,
        kind="evaluate" if experiment.evaluation.only else "train",
        rounds=writer.rounds,
        strategy=plan.identity["strategy.name"],
        parameters=plan.channels.split.shared.size,
        columns=plan.schema.columns_read,
        epsilon=spent if spent < math.inf else None,
        delta=privacy.delta if spent < math.inf else None,
        local_noise=privacy.local_noise or privacy.unit == "example",
        unit=privacy.unit,
        noise=privacy.noise,
        max_participations=privacy.max_participations,
        min_separation=privacy.min_separation,
    )
    return amend_job(job, experiment)
