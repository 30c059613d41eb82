"""Flower's older gRPC server, whose clients echo the model. Usage: flower_grpc.py server|client ADDRESS"""

import sys

from flwr.client import Client, start_client
from flwr.common import Code, FitIns, FitRes, Parameters, Status, ndarrays_to_parameters
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg

from benchmarks.speed.contenders.flower_echo import layers
from benchmarks.speed.contenders.job import Job
from benchmarks.speed.contenders.listening import await_listener


class Echo(Client):
    """Returns the bytes that it receives. Unlike a NumPyClient, it need not decode and encode them."""

    def fit(self, ins: FitIns) -> FitRes:
        return FitRes(Status(Code.OK, ""), ins.parameters, 1, {})


class Announcing(FedAvg):
    def aggregate_fit(self, server_round: int, results: list, failures: list) -> tuple[Parameters, dict]:
        assert not failures, failures[0]
        average = super().aggregate_fit(server_round, results, failures)
        job.announce(server_round)
        return average


if __name__ == "__main__":
    job, (role, address) = Job.given(), sys.argv[1:]
    if role == "client":
        await_listener(address)
        start_client(server_address=address, client=Echo(), insecure=True)
    else:
        strategy = Announcing(
            fraction_evaluate=0.0,
            min_fit_clients=job.clients,
            min_available_clients=job.clients,
            initial_parameters=ndarrays_to_parameters(layers(job)),
        )
        start_server(server_address=address, config=ServerConfig(job.rounds), strategy=strategy)
