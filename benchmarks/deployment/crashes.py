"""SIGKILL the server and its clients at random moments, and compare with an undisturbed simulation.

Usage: python benchmarks/deployment/crashes.py STRATEGY [KILLS [secure]]
"""

import json
import random
import sys
import time

from harness import trial, until

SIZES = {"north": 90, "south": 50, "west": 70}
SECURE = {"privacy.secure_aggregation": True, "privacy.max_dropout": 0}  # so that every sum is of all three

if __name__ == "__main__":
    overrides = {"strategy.name": sys.argv[1]} | (SECURE if sys.argv[3:] == ["secure"] else {})
    settings = [f"{key}={json.dumps(value)}" for key, value in overrides.items()]
    kills = int(sys.argv[2]) if sys.argv[2:] else 50
    chance = random.Random(0)
    with trial() as t:
        t.lay_out(32, SIZES)

        def start(name: str):
            return t.server(*settings) if name == "server" else t.client(name)

        running = {name: start(name) for name in ("server", *SIZES)}
        for kill in range(kills):
            if kill % 5 < 4:  # usually during training, and sometimes while the last victim is restarting
                done = t.rounds_done()
                until(lambda done=done: t.rounds_done() > done + 1)
            time.sleep(chance.uniform(0, 0.1 if kill % 5 < 4 else 1))
            victim = chance.choice(list(SIZES)) if kill % 2 else "server"
            running[victim].kill()
            running[victim].wait()
            running[victim] = start(victim)

        running.pop("server").terminate()
        until(lambda: sum(process.poll() is None for process in t.started) <= len(SIZES))
        t.finish(t.server(*settings, f"rounds={t.rounds_done() + 3}"), *running.values())
        gap = t.gap_to_simulation(overrides)
        print(f"{kills} kills in {t.rounds_done()} rounds; the largest difference in a weight is {gap:g}")
        sys.exit(gap > 1e-6)
