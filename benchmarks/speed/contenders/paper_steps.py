"""Trains one of the papers' models in PyTorch. With `export`, it writes the model and its data for fedort."""

import sys
import warnings

import numpy as np
import torch

from benchmarks.speed.contenders.paper_models import model_and_data
from benchmarks.speed.contenders.pytorch import DEVICE, SGD, announce, job

if __name__ == "__main__":
    torch.set_num_threads(1)
    model, x, y = model_and_data(job.model, job.width, job.size, job.examples)
    if sys.argv[1:] == ["export"]:
        np.save(job.file("train", "x"), x.numpy())
        np.save(job.file("train", "y"), y.numpy())
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                *(model, (x[:2],), job.model_file),
                dynamo=False,
                opset_version=17,
                do_constant_folding=False,
                training=torch.onnx.TrainingMode.TRAINING,
                input_names=["x"],
                dynamic_axes={"x": {0: "batch"}},
            )
        sys.exit()

    model, x, y = model.to(DEVICE), x.to(DEVICE), y.to(DEVICE)
    if job.channels_last and x.ndim == 4:
        model, x = (
            model.to(memory_format=torch.channels_last),
            x.contiguous(memory_format=torch.channels_last),
        )
    sgd, forward = SGD(model.parameters(), lr=job.lr), torch.compile(model) if job.compile else model
    for number in range(1, job.rounds + 1):
        for inputs, labels in zip(x.split(job.batch_size), y.split(job.batch_size), strict=True):
            sgd.zero_grad()
            torch.nn.functional.cross_entropy(forward(inputs).flatten(0, -2), labels.flatten()).backward()
            sgd.step()
        announce(number)
