"""Writes the files in this folder. It needs torch and onnxscript, and the tests do not run it.

Each .onnx is an export of a model, and the model's .npz holds its data, and its state_dict before and after
three full-batch steps of SGD in PyTorch.
"""

from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

HERE = Path(__file__).parent


class Text(nn.Module):
    """Square layers with and without a bias, attention, an output tied to the embedding, and buffers."""

    def __init__(self):
        super().__init__()
        self.register_buffer("places", torch.arange(4))
        self.register_buffer("std", torch.rand(6) + 0.5)
        self.embed, self.place = nn.Embedding(7, 6), nn.Embedding(4, 6)
        self.blocks = nn.ModuleList([nn.TransformerEncoderLayer(6, 2, 6, 0.0, batch_first=True)])
        self.mix = nn.Sequential(nn.Linear(6, 6, bias=False), nn.Tanh(), nn.Sequential(nn.Linear(6, 6)))
        self.out = nn.Linear(6, 7, bias=False)
        self.out.weight = self.embed.weight

    def forward(self, x):
        hidden = (self.embed(x) + self.place.weight) / self.std
        return self.out(self.mix(self.blocks[0](hidden))).mean(1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, num_layers=2, bidirectional=True, batch_first=True)
        self.gru = nn.GRU(8, 4, batch_first=True)
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.gru(self.lstm(x)[0])[0][:, -1])


def pictures():
    layers = nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(), nn.Linear(27, 3)
    return nn.Sequential(*layers)


def export(model, x, path, **options):
    torch.onnx.export(model, (x,), path, input_names=["x"], external_data=False, **options)
    exported = onnx.load(path)
    for node in exported.graph.node:
        kept = [entry for entry in node.metadata_props if not entry.key.endswith("stack_trace")]
        del node.metadata_props[:]
        node.metadata_props.extend(kept)
    onnx.save(exported, path)


def write(name, model, x):
    with torch.no_grad():  # as after some training, so that no two tensors are equal
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    y = torch.randint(3, (len(x),))
    legacy = {"dynamo": False, "opset_version": 17, "dynamic_axes": {"x": {0: "batch"}}}
    if name == "pictures":
        export(model.eval(), x, HERE / "pictures_folded.onnx", **legacy)
        legacy["training"] = torch.onnx.TrainingMode.TRAINING
    else:
        export(model.eval(), x, HERE / f"{name}_dynamo.onnx", dynamo=True)
    export(model, x, HERE / f"{name}_legacy.onnx", **legacy)

    # Only now, since exporting in training mode moves BatchNorm's statistics.
    arrays = {"x": x, "y": y} | {f"before/{key}": value.clone() for key, value in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    arrays |= {f"after/{key}": value for key, value in model.state_dict().items()}
    np.savez_compressed(HERE / f"{name}.npz", **{key: value.numpy() for key, value in arrays.items()})


if __name__ == "__main__":
    torch.manual_seed(0)
    write("text", Text(), torch.randint(7, (5, 4)))
    write("recurrent", Recurrent(), torch.randn(5, 2, 3))
    write("pictures", pictures(), torch.randn(5, 1, 5, 5))
