"""A round as one compiled JAX function, which scans over the clients and over each one's batches."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.speed.contenders.job import Job

job = Job.given()


def scores(weights: list[jax.Array], x: jax.Array) -> jax.Array:
    for at in range(0, len(weights), 2):
        x = (jax.nn.relu(x) if at else x) @ weights[at] + weights[at + 1]
    return x


def loss(weights: list[jax.Array], x: jax.Array, y: jax.Array) -> jax.Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(scores(weights, x)), y[:, None], 1).mean()


@jax.jit
def one_round(start: list[jax.Array], x: jax.Array, y: jax.Array, rows: jax.Array) -> list[jax.Array]:
    def step(weights: list[jax.Array], batch: jax.Array) -> tuple[list[jax.Array], None]:
        gradients = jax.grad(loss)(weights, x[batch], y[batch])
        return [w - job.lr * g for w, g in zip(weights, gradients, strict=True)], None

    def client(total: list[jax.Array], batches: jax.Array) -> tuple[list[jax.Array], None]:
        trained = jax.lax.scan(step, start, batches)[0]
        return [t + w / job.seats for t, w in zip(total, trained, strict=True)], None

    return jax.lax.scan(client, [0 * w for w in start], rows)[0]


if __name__ == "__main__":
    train, test = (
        (jnp.array(x.reshape(len(x), -1)), jnp.array(y))
        for s in ("train", "test")
        for x, y in job.shares(s, 1)
    )
    model, random = [jnp.array(w.T) for w in job.initial_weights()], np.random.default_rng(0)
    shards = np.arange(job.examples).reshape(job.clients, -1)
    for number in range(1, job.rounds + 1):
        cohort = random.permuted(random.choice(shards, job.seats, replace=False), axis=1)
        model = jax.block_until_ready(one_round(model, *train, cohort.reshape(job.seats, -1, job.batch_size)))
        hits = job.evaluates(number) and (scores(model, test[0]).argmax(1) == test[1]).mean()
        job.announce(number, float(hits) if job.evaluates(number) else None)
