"""Six models of the sizes that federated papers train, in PyTorch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

Norm = Callable[[int], nn.Module]
CLASSES, CHARACTERS, WORDS = 10, 90, 4000


def _classifier(channels: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASSES)]


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, norm: Norm) -> None:
        super().__init__()
        self.conv1, self.norm1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), norm(outputs)
        self.conv2, self.norm2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), norm(outputs)
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.extend([nn.Conv2d(inputs, outputs, 1, stride, bias=False), norm(outputs)])

    def forward(self, x: Tensor) -> Tensor:
        return (self.norm2(self.conv2(self.norm1(self.conv1(x)).relu_())) + self.shortcut(x)).relu_()


def resnet(widths: list[int], depth: int, norm: Norm) -> nn.Module:
    channels = widths[0]
    net = nn.Sequential(nn.Conv2d(3, channels, 3, 1, 1, bias=False), norm(channels), nn.ReLU(True))
    for stage, width in enumerate(widths):
        for block in range(depth):
            net.append(BasicBlock(channels, channels := width, 2 if stage and not block else 1, norm))
    return net.extend(_classifier(channels))


class InvertedResidual(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        wide = 6 * inputs
        super().__init__(
            *(nn.Conv2d(inputs, wide, 1, bias=False), nn.BatchNorm2d(wide), nn.ReLU6()),
            *(nn.Conv2d(wide, wide, 3, stride, 1, groups=wide, bias=False), nn.BatchNorm2d(wide), nn.ReLU6()),
            *(nn.Conv2d(wide, outputs, 1, bias=False), nn.BatchNorm2d(outputs)),
        )
        self.is_residual = stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x) if self.is_residual else super().forward(x)


def mobilenet(widths: list[int]) -> nn.Module:
    blocks = map(InvertedResidual, widths, widths[1:], [1, 1, 2, 1, 2, 1, 1])
    return nn.Sequential(nn.Conv2d(3, widths[0], 3, 1, 1), nn.ReLU6(), *blocks, *_classifier(widths[-1]))


def cnn(first: int, second: int, hidden: int, size: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, first, 3), nn.ReLU(True), nn.Conv2d(first, second, 3), nn.ReLU(True), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(second * ((size - 4) // 2) ** 2, hidden), nn.ReLU(True)),
        nn.Linear(hidden, CLASSES),
    )


class CharLstm(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(CHARACTERS, 8), nn.LSTM(8, hidden, 2, batch_first=True)
        self.fc = nn.Linear(hidden, CHARACTERS)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.lstm(self.embedding(x))[0])


class DecoderLayer(nn.Module):
    def __init__(self, width: int, heads: int = 4) -> None:
        super().__init__()
        self.heads, self.norm1, self.norm2 = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        by_head = self.qkv(self.norm1(x)).reshape(batch, length, 3, self.heads, width // self.heads)
        attended = functional.scaled_dot_product_attention(*by_head.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).reshape(batch, length, width))
        return x + self.down(functional.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self, width: int, length: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(WORDS, width)
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        self.layers, self.fc = nn.Sequential(*map(DecoderLayer, [width] * 3)), nn.Linear(width, WORDS)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.layers(self.embedding(x) + self.positions))


def model_and_data(name: str, width: float, size: int, examples: int) -> tuple[nn.Module, Tensor, Tensor]:
    """A model with `width` times its usual channels, and random pictures or sequences of this size."""

    def wider(*channels: int) -> list[int]:
        return [4 * round(width * count / 4) for count in channels]

    torch.manual_seed(0)
    make, vocabulary = {
        "resnet20-bn": (partial(resnet, wider(16, 32, 64), 3, nn.BatchNorm2d), None),
        "resnet18-gn": (partial(resnet, wider(64, 128, 256, 512), 2, partial(nn.GroupNorm, 2)), None),
        "mobilenet": (partial(mobilenet, wider(16, 24, 24, 32, 32, 64, 64, 96)), None),
        "cnn-3x3": (partial(cnn, *wider(32, 64, 128), size), None),
        "char-lstm": (partial(CharLstm, *wider(256)), CHARACTERS),
        "transformer": (partial(Transformer, *wider(192), size), WORDS),
    }[name]
    model = make()
    for parameter in model.parameters():  # so that the exporter merges none
        parameter.data += 0.01 * torch.randn_like(parameter)
    if vocabulary:
        return model, *torch.randint(vocabulary, (2, examples, size))
    return model, torch.randn(examples, 3, size, size), torch.randint(CLASSES, (examples,))
