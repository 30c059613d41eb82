"""The PyTorch code that the peers share. Run as a program, it trains epochs without federation."""

from collections.abc import Iterable
from typing import Literal

import torch
from torch import Tensor, nn

from benchmarks.speed.contenders.architectures import CONVOLUTIONS, DENSE
from benchmarks.speed.contenders.job import EVALUATION_BATCH, Job

job = Job.given()


def _device() -> torch.device:
    """The GPU that fedort is given. PyTorch has no WebGPU, so it then takes its own way to the first GPU."""
    if job.device == "cpu":
        return torch.device("cpu")
    if not (gpu := torch.accelerator.current_accelerator(check_available=True)):
        raise SystemExit(f"PyTorch {torch.__version__} finds no GPU; install the build for yours")
    # Both as ORT does by default.
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    return torch.device(job.device if job.device.startswith("cuda") else gpu)


DEVICE = _device()


def announce(number: int) -> None:
    """Announce a round once the GPU has finished it."""
    if DEVICE.type != "cpu":
        torch.accelerator.synchronize(DEVICE)
    job.announce(number)


class PlainSGD:
    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        self._parameters, self._lr = list(parameters), lr
        self.param_groups = [{"lr": lr}]  # pfl reports it

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        torch._foreach_add_(self._parameters, [p.grad for p in self._parameters], alpha=-self._lr)


SGD = torch.optim.SGD if job.torch_optim else PlainSGD


def layers() -> nn.Module:
    net = nn.Sequential()
    for inputs, outputs, padding in CONVOLUTIONS.get(job.model, []):
        net.extend([nn.Conv2d(inputs, outputs, 5, padding=padding), nn.ReLU(inplace=True), nn.MaxPool2d(2)])
    for at, layer in enumerate(DENSE[job.model]):
        net.extend([nn.ReLU(inplace=True) if at else nn.Flatten(), nn.Linear(layer.inputs, layer.outputs)])
    return net


def network() -> nn.Module:
    """The model with fedort's initial weights, in the form that the job asks for."""
    net = layers()
    for parameter, values in zip(net.parameters(), job.initial_weights(), strict=True):
        parameter.data = torch.from_numpy(values)
    net.to(DEVICE)
    if job.channels_last:
        net.to(memory_format=torch.channels_last)
    if job.compile:
        forward = net.forward
        net.forward = torch.compile(lambda x: forward(x))  # `net.compile` skips PyTorch's own classes
    return net


def shares(split: Literal["train", "test"], count: int) -> list[tuple[Tensor, Tensor]]:
    return [
        (torch.from_numpy(x).to(DEVICE), torch.from_numpy(y).to(DEVICE)) for x, y in job.shares(split, count)
    ]


def shuffled(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    order = torch.randperm(len(y))
    return x.index_select(0, order), y[order]


def train_epoch(net: nn.Module, x: Tensor, y: Tensor) -> None:
    sgd = SGD(net.parameters(), lr=job.lr)
    for rows in torch.randperm(len(y), device=DEVICE).split(job.batch_size):
        sgd.zero_grad()
        nn.functional.cross_entropy(net(x.index_select(0, rows)), y[rows]).backward()
        sgd.step()


@torch.no_grad()
def accuracy(net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return (torch.cat([net(batch).argmax(1) for batch in x.split(EVALUATION_BATCH)]) == y).float().mean()


if __name__ == "__main__":
    torch.set_num_threads(1)
    model, [examples] = network(), shares("train", 1)
    for number in range(1, job.rounds + 1):
        train_epoch(model, *examples)
        announce(number)
