"""SIGKILL a private run's server and devices at random moments, and check the devices' own records.

Usage: python benchmarks/deployment/private_crashes.py correlated|distributed|dp-sgd [KILLS]

No device may pass its limits. All must have seen one model in each round, so the server drew its noise once.
And a device that repeats a round must send the same update, so it drew its own once.
"""

import random
import sys
import time
from collections import defaultdict
from itertools import pairwise

from harness import trial, until

from fedort.store.site_record import SiteRecord

NAMES, SEPARATION = ["north", "south", "east", "west", "hill"], 2
MECHANISMS = {
    "correlated": ['privacy.noise="correlated"'],
    "distributed": ['privacy.noise="distributed"', "privacy.secure_aggregation=true"],
    "dp-sgd": ['privacy.unit="example"'],
}

if __name__ == "__main__":
    kills, chance = int(sys.argv[2]) if sys.argv[2:] else 50, random.Random(0)
    rounds = 30 * kills
    most = 2 * rounds // len(NAMES)  # just enough, so that each lost update counts
    settings = [*MECHANISMS[sys.argv[1]], f"rounds={rounds}", "round.clients=2", "privacy.clip=0.01"]
    settings += [
        "privacy.noise_multiplier=1",
        f"privacy.max_participations={most}",
        f"privacy.min_separation={SEPARATION}",
    ]
    with trial() as t:
        t.lay_out(32, dict.fromkeys(NAMES, 64))

        def start(name: str):
            return t.server(*settings) if name == "server" else t.client(name)

        running, done = {name: start(name) for name in ("server", *NAMES)}, 0
        while done < kills and (before := t.rounds_done()) < rounds - 30:
            until(lambda: t.rounds_done() > before + 1)
            time.sleep(chance.uniform(0, 0.05))
            victim, done = chance.choice(NAMES) if done % 2 else "server", done + 1
            running[victim].kill()
            running[victim].wait()
            running[victim] = start(victim)
        t.finish(running["server"])

        models, updates, repeats = defaultdict(set), defaultdict(set), 0
        for name in NAMES:
            record = SiteRecord(t.folder / name)
            for line in (line for run in record.runs() for line in record.sent(run)):
                repeats += (name, line["round"]) in updates
                models[line["round"]].add(line["weights"])
                updates[name, line["round"]].add(line["digest"])
        taken = [sorted(number for own, number in updates if own == name) for name in NAMES]
        closest = min(later - earlier for own in taken for earlier, later in pairwise(own))
        twice = sum(len(digests) > 1 for digests in (*models.values(), *updates.values()))
        print(
            f"{done} kills in {rounds} rounds, and {repeats} updates sent again. A device took part at most "
            f"{max(map(len, taken))} times of {most}, at least {closest} rounds apart; "
            f"{twice} draws were repeated"
        )
        sys.exit(bool(twice or closest < SEPARATION or max(map(len, taken)) > most))
