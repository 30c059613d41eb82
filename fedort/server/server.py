"""`Server`, which runs an experiment with real devices over gRPC."""

import threading
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self

from fedort.algorithms.algorithm import Algorithm
from fedort.config.experiment import ExperimentLike, PathLike
from fedort.core.arguments import checked
from fedort.core.errors import FedortError
from fedort.core.waiting import result_of
from fedort.data.sources import Source
from fedort.engine.compute import Compute
from fedort.preparation.given import Model
from fedort.rounds.messages import Metrics
from fedort.run.callbacks import Callback, OnRound
from fedort.run.given import join
from fedort.run.plan import Hooks, Plan
from fedort.server.host import Host
from fedort.server.served_run import check_servable, plan_for_devices
from fedort.store.journal import Journal, open_journal
from fedort.store.run import Run
from fedort.strategies import Strategy


@checked
class Server:
    """Runs an experiment with real clients into the folder `output`, or resumes it there.

    Call `run`, or use it as a context manager, which serves in the background. Port 0 takes a free port,
    and `address` then says which. With a `credential`, it speaks TLS and serves only enrolled devices.
    `status` is the port, or HOST:PORT, of the status page and the metrics. None or "off" serves neither.
    `web` is a HOST:PORT for browsers and invited devices. docs/browsers.md has its two options.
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
        web: str | None = None,
        web_origins: Iterable[str] = (),
        web_certificate: PathLike | None = None,
        engine: str = "auto",
        model: Model | None = None,
        example_input: Any = None,
        test: Source | None = None,
        strategy: Strategy | Algorithm | None = None,
        callbacks: Iterable[Callback] = (),
        on_round: OnRound | None = None,
    ) -> None:
        self._experiment, model_given, examples = join(experiment, model, example_input, test, "Server")
        check_servable(self._experiment)
        self._output = Path(output)
        self._host = Host(listen, credential, insecure, status, web, web_origins, web_certificate)
        self._on_round = on_round
        self._hooks = Hooks(
            strategy, tuple(callbacks), self._call_back, Compute(engine), model=model_given, test=examples
        )
        self._calling_back: threading.Thread | None = None

    @property
    def address(self) -> str:
        """The HOST:PORT that the server listens on."""
        return str(self._host.address)

    @property
    def status_url(self) -> str | None:
        """The address of the status page, if one is served."""
        return f"http://{self._host.status}/" if self._host.status else None

    @property
    def web_url(self) -> str | None:
        """The address of the page by which a browser joins, if one is served."""
        return self._host.web.url if self._host.web else None

    def run(self) -> Run:
        """Serve until the run is complete."""
        with self:
            return self.wait()

    def start(self) -> None:
        """Prepare the model, and return once clients can connect."""
        if self._host.thread is not None:
            raise FedortError("a Server starts only once; make another to resume the run")
        with ExitStack() as stack:
            journal = stack.enter_context(open_journal(self._output))
            plan = plan_for_devices(self._experiment, journal, self._hooks)
            self._host.start(partial(self._serve, plan, journal), stack.pop_all())

    def wait(self, timeout: float | None = None) -> Run:
        """Wait until the run is complete or stopped, and return it. Raises what ended it, or TimeoutError."""
        if self._host.thread is None:
            raise FedortError("the Server has not started; call run, or start before wait")
        result_of(self._host.outcome, timeout)
        self._hooks.model.take_result(run := Run(self._output))
        return run

    def stop(self) -> None:
        """Stop serving. Completed rounds are kept, and clients wait for the server to come back."""
        if self._host.thread is None:
            return
        self._host.interrupt()
        if threading.current_thread() is not self._calling_back:  # the server waits for `on_round` to return
            self._host.thread.join()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _call_back(self, metrics: Metrics) -> None:
        self._calling_back = threading.current_thread()
        if self._on_round:
            self._on_round(metrics)

    async def _serve(self, plan: Plan, journal: Journal) -> None:
        run = self._host.open_run(plan, journal)
        async with self._host.serving(run):
            await self._host.open(f"{run.dispatcher.collector.schedule.goal} clients a round")
            await run.run()
