"""One of pfl-research's processes. They share the cohort, and the test data too."""

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.internal.ops.pytorch_ops import distributed
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel

from benchmarks.speed.contenders.pytorch import SGD, accuracy, job, network, shares, shuffled


class EndOfRound(TrainingProcessCallback):
    def __init__(self) -> None:
        self._test = shares("test", distributed.world_size)[distributed.global_rank]

    def after_central_iteration(
        self, aggregate_metrics: Metrics, model: PyTorchModel, *, central_iteration: int
    ) -> tuple[bool, Metrics]:
        number, score = central_iteration + 1, None
        if job.evaluates(number):
            [score] = distributed.all_reduce([accuracy(model.pytorch_model, *self._test)], average=True)
        if distributed.global_rank == 0:
            job.announce(number, score)
        return False, Metrics()


if __name__ == "__main__":
    torch.set_num_threads(job.threads)
    np.random.seed(0)  # pfl's processes must draw the same cohorts
    net, shards = network(), shares("train", job.clients)
    net.loss = lambda x, y: torch.nn.functional.cross_entropy(net(x), y)
    net.metrics = lambda x, y: {"none": Weighted(0, 1)}  # or its first round would score each client twice
    users = FederatedDataset(
        lambda client: Dataset(shuffled(*shards[client]), user_id=client),
        get_user_sampler("minimize_reuse", list(range(job.clients))),
    )
    FederatedAveraging().run(
        NNAlgorithmParams(job.rounds, job.rounds, train_cohort_size=job.seats, val_cohort_size=0),
        SimulatedBackend(users, None, postprocessors=[WeightByDatapoints()]),
        PyTorchModel(net, SGD, SGD(net.parameters(), lr=1.0)),
        NNTrainHyperParams(local_learning_rate=job.lr, local_num_epochs=1, local_batch_size=job.batch_size),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[EndOfRound()],
        send_metrics_to_platform=False,
    )
