"""An algorithm of no paper that uses every channel. `algorithms.echo` states it in NumPy."""

import numpy as np

import fedort


class Echo(fedort.Algorithm):
    def step(self, client, batch):
        g = client.gradient(client.weights - client.server["pace"] * client.server["direction"], batch)
        client.scratch["trail"] = 0.5 * client.scratch["trail"] + g / (1 + client.steps)
        g["b2"] *= 2
        client.descend(g / np.sqrt(1 + g.dot(g)) + 0.1 * np.tanh(client.kept["memory"]))

    def finish(self, client):
        trail = client.scratch["trail"]
        client.kept["visits"] += 1
        client.kept["memory"] += (trail - client.kept["memory"]) / client.kept["visits"]
        client.send("sign", trail.tanh())
        client.send("length", (client.weights - client.received).norm() * client.steps / client.examples)
        client.weights = client.weights + 0.01 * client.lr * trail / client.round


class Relay:
    def step(self, aggregate, state):
        state["direction"], state["pace"] = aggregate.sent["sign"], 0.1 * float(aggregate.sent["length"])
        return aggregate.delta


def echo():
    return fedort.strategies.Strategy(algorithm=Echo(), server_rule=Relay())
