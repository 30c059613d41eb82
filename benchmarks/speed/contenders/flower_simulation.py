"""Flower's simulation engine, on Ray."""

import torch
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation

from benchmarks.speed.contenders import flower_plain, flower_training
from benchmarks.speed.contenders.flower_rounds import run_rounds
from benchmarks.speed.contenders.job import CORES
from benchmarks.speed.contenders.pytorch import accuracy, job, shares

server, net, [test] = ServerApp(), flower_training.net, shares("test", 1)
client = (flower_training if job.keeps_model else flower_plain).client


def score(arrays: ArrayRecord) -> float:
    net.load_state_dict(arrays.to_torch_state_dict())
    return float(accuracy(net, *test))


@server.main()
def main(grid: Grid, _: Context) -> None:
    torch.set_num_threads(CORES)  # for scoring, while the actors are idle
    grid.pull_interval = job.poll_seconds
    run_rounds(job, grid, ArrayRecord(net.state_dict()), score)


if __name__ == "__main__":
    backend = {
        "client_resources": {"num_cpus": 1, "num_gpus": 0},
        "init_args": {"num_cpus": job.processes, "include_dashboard": False, "log_to_driver": False},
    }
    run_simulation(server, client, job.clients, backend_config=backend)
