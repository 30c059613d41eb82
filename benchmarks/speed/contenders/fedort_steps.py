"""Trains epochs with `fedort.Trainer` on one thread, with the optimizer fused as on a client."""

import fedort
from benchmarks.speed.contenders.job import Job

if __name__ == "__main__":
    job = Job.given()
    trainer = fedort.Trainer(
        job.bundle, lr=job.lr, threads=1, fused=True, engine=job.engine, device=job.device
    )
    [examples] = job.shares("train", 1)
    for number in range(1, job.rounds + 1):
        trainer.fit(examples, batch_size=job.batch_size)
        job.announce(number)
