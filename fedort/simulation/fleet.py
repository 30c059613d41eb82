"""The model of the simulated devices: their speed, bandwidth, availability and drop-outs."""

import math
from pathlib import Path

import numpy as np

from fedort.config.settings import FleetSettings
from fedort.core.arrays import Array
from fedort.core.randomness import chance, permutation
from fedort.data.partition.population import Population
from fedort.data.partition.schemes import held_out_count
from fedort.rounds.messages import Task
from fedort.simulation.trace import Device, FleetTrace, Windows

_DAY = 86_400.0
_UNSET = {"speed": math.inf, "download": math.inf, "upload": math.inf, "availability": 1.0, "dropout": 0.0}


class Fleet:
    """Gives each client its traits, by its rank in a shuffle, so that a fraction of clients is exact."""

    def __init__(self, settings: FleetSettings, population: Population, seed: int) -> None:
        self._settings = settings
        self._population = population
        self._seed = seed
        self._ranks: dict[str, Array] = {}
        self._trace = FleetTrace(Path(settings.trace), population, settings) if settings.trace else None
        self.digest = self._trace.digest if self._trace else None
        self.period = settings.period or (self._trace.length if self._trace else 0) or _DAY
        self.always_online = not (settings.availability or (self._trace and self._trace.has_absences))

    def is_faulty(self, client: str) -> bool:
        faulty = self._settings.faulty
        return faulty is not None and self._rank("faulty", client) < faulty.fraction

    def is_online(self, client: str, now: float) -> bool:
        return self.always_online or self._online_span(client, now)[0] <= now

    def next_change(self, client: str, now: float) -> float:
        """When the client next comes online or goes offline."""
        start, end = (-math.inf, math.inf) if self.always_online else self._online_span(client, now)
        return start if start > now else end

    def outcome(
        self, client: str, task: Task, nbytes: tuple[int, int], now: float, serial: int
    ) -> tuple[float, bool]:
        """When a task that starts now ends, and whether that is because the client is lost.

        `nbytes` is what it downloads, and what it uploads.
        """
        if not self._settings.models_time:
            return now, False
        seconds = nbytes[0] / self._trait("download", client) + nbytes[1] / self._trait("upload", client)
        if (speed := self._trait("speed", client)) < math.inf:
            examples = self._population.size_of(client)
            local = task.for_client(client).local
            seconds += local.examples_seen(examples - held_out_count(examples, task.holdout)) / speed
        draw, dropout = chance(self._seed, "dropout", serial), min(1, self._trait("dropout", client))
        ends = now + seconds * (draw / dropout if draw < dropout else 1)  # a drop-out comes at any moment
        offline = math.inf if self.always_online else self._online_span(client, now)[1]
        return min(ends, offline), draw < dropout or offline < ends

    def _device(self, client: str) -> Device:
        return self._trace.device_of(client) if self._trace else Device()

    def _rank(self, key: str, client: str) -> float:
        count = len(self._population.clients)
        if key not in self._ranks:
            self._ranks[key] = permutation(count, self._seed, "fleet", key).astype(np.uint32)
        return (int(self._ranks[key][self._population.position(client)]) + 0.5) / count

    def _trait(self, key: str, client: str) -> float:
        if key in (traced := self._device(client).traits):
            return traced[key]
        distribution = getattr(self._settings, key)
        return distribution.quantile(self._rank(key, client)) if distribution else _UNSET[key]

    def _online_span(self, client: str, now: float) -> tuple[float, float]:
        """The stretch of being online that holds `now`, or else the next one."""
        windows: Windows = self._device(client).windows
        if not windows and (share := self._trait("availability", client)) > 0:
            start = self._rank("phase", client) * self.period
            windows = [(start, start + share * self.period)]
        if len(windows) == 1 and windows[0][1] - windows[0][0] >= self.period * (1 - 1e-12):
            return -math.inf, math.inf
        if len(windows) > 1 and (windows[0][0], windows[-1][1]) == (0, self.period):  # they wrap around
            windows = [*windows[1:-1], (windows[-1][0], self.period + windows[0][1])]
        cycle = math.floor(now / self.period)
        for turn in range(cycle - 1, cycle + 3):
            for start, end in windows:
                if turn * self.period + end > now:
                    return turn * self.period + start, turn * self.period + end
        return math.inf, math.inf
