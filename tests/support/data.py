"""Reading data as a simulation with one client would, without a model."""

import struct

from fedort.config import validation
from fedort.config.settings import Schema
from fedort.core.signature import Field
from fedort.data.loading import load
from fedort.data.partition.training_data import TrainingData
from fedort.data.schema.infer_schema import infer
from fedort.data.sources import read


def classifier(*shape, classes=2):
    return Field("x", "float32", shape), Field("target", "int64", (), True, 0, classes - 1)


def regressor(*shape, outputs=1):
    return Field("x", "float32", shape), Field("target", "float32", (outputs,), True)


def schema(**keys):
    return validation.convert(keys, Schema, "data")


def inferred(signature, *sources, test=None, **keys):
    return infer(schema(**keys), signature, [read(source) for source in sources], test and read(test))


def arrays(source, signature, **keys):
    data = load(source, signature, schema=inferred(signature, source, **keys))
    return tuple(data.take(slice(None)).arrays[field.name] for field in signature)


def lists(source, signature, **keys):
    return tuple(array.tolist() for array in arrays(source, signature, **keys))


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def load_population(settings, signature, seed, make=None):
    return TrainingData(settings, make).population(settings, signature, seed, None)
