"""A server that runs the jobs of a queue in turn, and waits for more."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import msgspec

from fedort.config.experiment import Experiment
from fedort.core.errors import FedortError
from fedort.core.waiting import result_of
from fedort.rounds.messages import Metrics
from fedort.run.plan import Hooks
from fedort.server.host import Host
from fedort.server.jobs import SubmittedModel
from fedort.server.served_run import ServedRun, plan_for_devices
from fedort.store.journal import open_journal
from fedort.store.queue import Entry, JobState, Queue
from fedort.store.run import read_header
from fedort.wire import federation_pb2 as pb

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_CANCELLED = "its operator has cancelled it"
_MOST_SHOWN = 50  # jobs, on the status page


class QueueServer:
    """Serves each job as `Server` would. A job that fails is marked so, and the next one starts."""

    def __init__(self, queue: Queue, host: Host, on_round: Callable[[Entry, Metrics], object]) -> None:
        self._queue, self._host, self._on_round = queue, host, on_round
        self._of_the_job = ExitStack()  # closed only once none of the job's threads is at work

    def run(self) -> None:
        """Serve until interrupted. The job under way goes on at the next start."""
        host, held = self._host, ExitStack()
        held.enter_context(self._queue.serving())
        held.push(self._of_the_job)
        host.more_facts = lambda: {"jobs": msgspec.to_builtins(self._queue.jobs()[-_MOST_SHOWN:])}
        try:
            host.start(self._serve, held)
            result_of(host.outcome)
        finally:
            host.interrupt()
            assert host.thread is not None
            host.thread.join()

    async def _serve(self) -> None:
        self._note_ends()
        await self._host.open(f"the jobs of {self._queue.folder}")
        while True:
            while (job := await asyncio.to_thread(self._take_next)) is None:
                self._note_ends()
                await asyncio.sleep(_POLL_SECONDS)
            log.info("job %s is starting", job.name)
            try:
                is_complete = await self._serve_job(job)
            except OSError:  # the disk's fault would fail every job in turn
                raise
            except Exception as error:
                cause = str(error) if isinstance(error, FedortError) else f"{type(error).__name__}: {error}"
                log.error("job %s has failed: %s", job.name, cause)
                await asyncio.to_thread(self._end, job, "failed", cause)
            else:
                if is_complete:
                    await asyncio.to_thread(self._end, job, "complete")
                log.info("job %s is %s", job.name, self._state_of(job))
            self._of_the_job.close()
            self._note_ends()

    async def _serve_job(self, job: Entry) -> bool:
        run = await asyncio.to_thread(self._open, job)
        self._note_ends()
        async with self._host.serving(run):
            is_complete = await run.run(lambda: self._state_of(job) == "running")
            if not is_complete and self._state_of(job) == "cancelled":
                await run.manager.farewell(_CANCELLED)
        return is_complete

    def _open(self, job: Entry) -> ServedRun:
        folder = self._queue.run_folder(job.name)
        experiment = Experiment.from_dict(read_header(folder).experiment | {"rounds": job.rounds})
        journal = self._of_the_job.enter_context(open_journal(folder))
        hooks = Hooks(on_round=partial(self._on_round, job), model=SubmittedModel())
        return self._host.open_run(plan_for_devices(experiment, journal, hooks), journal)

    def _take_next(self) -> Entry | None:
        """Mark the next job as running: the one that a crash cut short, or else the first in the queue."""
        if not any(job.state in ("running", "queued") for job in self._queue.jobs()):
            return None
        with self._queue.editing() as jobs:
            due = [job for state in ("running", "queued") for job in jobs if job.state == state]
            for job in due[:1]:
                job.enter("running")
        return next(iter(due), None)

    def _end(self, job: Entry, state: JobState, error: str = "") -> None:
        with self._queue.job(job.name) as stored:
            if stored.rounds == job.rounds:  # or the operator has given it more meanwhile
                stored.enter(state, error)

    def _state_of(self, job: Entry) -> JobState:
        return next(other.state for other in self._queue.jobs() if other.name == job.name)

    def _note_ends(self) -> None:
        errors = {"complete": "", "failed": "its job has failed", "cancelled": _CANCELLED}
        self._host.board.ends = {
            job.run_id: pb.End(error=errors[job.state]) for job in self._queue.jobs() if job.state in errors
        }
