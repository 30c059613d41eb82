"""The two baselines of a federation: all the data pooled, and each site alone."""

import logging
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from fedort.algorithms import plain
from fedort.core.arrays import Weights
from fedort.core.errors import DivergedError, InputError
from fedort.core.randomness import derive
from fedort.data.dataset import Dataset
from fedort.data.partition.population import Population
from fedort.data.partition.schemes import hold_out
from fedort.data.schema.preprocessing import preprocess
from fedort.engine.evaluator import Evaluator
from fedort.engine.loading import load_module
from fedort.engine.loop import fit
from fedort.rounds.messages import Checkpoint, Metrics
from fedort.rounds.personal import ParameterSplit
from fedort.rounds.stopping import sources_of
from fedort.run.judging import judge
from fedort.run.plan import Plan

log = logging.getLogger(__name__)

_MOST_ALONE, _MOST_POOLED = 20, 10_000  # clients


def check_baselines(plan: Plan, population: Population) -> None:
    if not sources_of(plan.experiment.to_dict()):
        raise InputError(
            "the baselines have no data to be scored on; set data.test, data.holdout or data.site_test"
        )
    if len(population.clients) > _MOST_POOLED:
        raise InputError(
            f"the baselines pool the data of up to {_MOST_POOLED:,} clients, not {len(population.clients):,}"
        )


def train_baselines(plan: Plan, population: Population, last: Checkpoint) -> dict[str, Metrics]:
    """Each baseline's scores after as many rounds of `[local]`'s training, with no strategy or noise.

    All are scored on the same data as the run, and a site alone also on its own held-out examples.
    """
    experiment, bundle, compute = plan.experiment, plan.bundle, plan.hooks.compute
    seed, start = experiment.seed, Checkpoint(0, bundle.initial_weights())
    training, judged, unseen = dict[str, Dataset](), dict[str, Dataset](), list[Dataset]()
    for client in population.clients:
        if experiment.evaluation.is_unseen(client, seed):
            unseen.append(population.data_of(client))
        else:
            training[client], held_out = hold_out(
                population.data_of(client), experiment.data.holdout, seed, client
            )
            judged[client] = population.tests.get(client, held_out)
    test = plan.test and preprocess(plan.test, population.schema, bundle.signature)
    scoring = last.cohort if experiment.evaluation.clients == "cohort" else judged
    sources = {
        "test": test,
        "holdout": Dataset.joined([judged[client] for client in scoring]),
        "unseen": Dataset.joined(unseen),
    }
    module = load_module(bundle, plain.fused(experiment.local, ParameterSplit(bundle.manifest)), compute)
    evaluator = Evaluator(bundle, compute)

    def trained(name: str, clients: Sequence[str]) -> Weights:
        data, weights = Dataset.joined([training[client] for client in clients]), start.weights
        assert data
        for number in range(1, last.round + 1):
            task = plan.task(start, "train", number)
            local = task.for_client(clients[0]).local
            module.set_weights(weights)
            module.reset([])
            fit(
                module,
                data,
                replace(local, steps=local.steps and local.steps * len(clients)),
                derive(seed, name, number),
            )
            weights = module.get_weights().copy()
        return weights

    scores: dict[str, Metrics] = {}
    alone = [client for client in population.sample(_MOST_ALONE) if client in training]
    for name, clients in {
        "pooled": list(training),
        **{f"alone/{client}": [client] for client in alone},
    }.items():
        log.info("training the baseline %s", name)
        scores[name] = {}
        try:
            weights = trained(name, clients)
        except DivergedError as error:
            log.warning("the baseline %s has no scores: %s", name, error)
            continue
        for source, data in (sources | {"own": judged[clients[0]] if name != "pooled" else None}).items():
            figures = judge(evaluator, plan.judging.central, weights, data)[0] if data else {}
            scores[name] |= {
                f"{source}_{key}": value for key, value in figures.items() if np.isfinite(value).all()
            }
    return scores
