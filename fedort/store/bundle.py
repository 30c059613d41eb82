"""A bundle: a model made ready to train. docs/formats.md describes its files."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, get_args

import msgspec
import safetensors.numpy

from fedort.config.settings import LOSS_KINDS, Schema
from fedort.core.arrays import Array, Weights
from fedort.core.errors import InputError
from fedort.core.files import file_digest, share_file
from fedort.core.manifest import Manifest
from fedort.core.mapping import LARGE_MODEL
from fedort.core.signature import Prediction, Signature
from fedort.store.documents import read_document, write_document

FORMAT = 2  # which a bundle has only if release 1 would export it wrongly

INDEX = "bundle.json"
PORTABLE_GRAPH = "portable_model.onnx"  # the loss and its gradients, from which each engine derives its graph
EVAL_GRAPH = "eval_model.onnx"
CONSTANTS = "constants.bin"  # frozen weights, shared by the graphs
TENSORS = "tensors.safetensors"  # the initial weights, and the places of `Scatter` recipes
TEMPLATE = "model.onnx"  # the user's graph, into which trained weights are exported
TOKENIZER = "text.json"  # for a run on text: the tokenizer, and how a chat is written out
TRAINING_GRAPH = "training_model.onnx"  # this and the next two are what ORT's training API loads
CHECKPOINT = "checkpoint"
OPTIMIZER_GRAPH = "optimizer_model.onnx"
ENGINES = ("training", "portable")
EXPORT_FILES = (TEMPLATE, TENSORS)  # a device fetches these only if it keeps the model for prediction

# A graph may have other forms, which compute the same: with fedort's own kernels, or rewritten for a CPU.
Form = Literal["native", "cpu"]


def form_file(form: str, name: str) -> str:
    return f"{form}_{name}"


FORM_FILES = {form_file(form, name) for form in get_args(Form) for name in (PORTABLE_GRAPH, EVAL_GRAPH)}

# Names within the graphs.
LOSS = "fedort/loss"
LOSS_GRADIENT = "fedort/loss_gradient"  # the constant 1 from which the backward pass starts
RANDOM_KEY = "fedort/random_key"  # two int32 values from which a step's randomness derives
SHAPE_CHECK = "fedort/shape_check/"  # with a target's name: the node that fails if its shape is wrong
EVAL_OUTPUTS = ("fedort/loss_sums", "fedort/loss_counts", "fedort/correct", "fedort/labels")
SCORES = "fedort/scores"  # the evaluation graph's last output: the logits or values that metrics judge
GRADIENT = "fedort/gradient/"  # with a weight's name: an output of the portable graph,
NEXT_VALUE = "fedort/next/"  # and with a statistic's, another
EXPOSED = "fedort/exposed/"  # with a name from model.expose: an output that keeps that value in the graph
IN_THE_LOSS = "the loss"  # how the doc string starts in the nodes that fedort adds to compute it
SCALES = "/fedort.scales"  # after a narrowed weight's name: what each of its rows is multiplied by
CONV_GRAD = "fedort.conv_grad"  # in a node's metadata: how ORT's ConvGrad operator would give its output
GRADIENT_BUFFER = "_grad.accumulation.buffer"  # ORT finds a weight's gradient by this suffix,
HIDDEN_OUTPUT = "_grad.accumulation.out"  # and leaves outputs with this one unfetched


class Scatter(msgspec.Struct, frozen=True, tag=True):
    """An initializer into whose recorded places `parameter` goes, over and over if there are more places."""

    initializer: str
    parameter: str


class LowRank(msgspec.Struct, frozen=True, tag=True):
    """initializer += scale · left @ right"""

    initializer: str
    left: str
    right: str
    scale: float


class Copy(msgspec.Struct, frozen=True, tag=True):
    """An initializer that is tied to another."""

    initializer: str
    source: str
    transposed: bool


Recipe = Scatter | LowRank | Copy


class Tensor(msgspec.Struct, frozen=True):
    """What became of one of the model's initializers, and why."""

    name: str
    shape: tuple[int, ...]
    role: str
    reason: str = ""
    guessed: bool = False


class Index(msgspec.Struct, frozen=True, kw_only=True):
    """The content of bundle.json. Release 1's devices read it too, so it may only gain optional keys."""

    format: int = 1
    manifest: Manifest
    signature: Signature
    settings: dict[str, Any]  # the [model] table, with digests in place of paths
    external_data: dict[str, str]  # digests of the files that the model referred to
    recipes: tuple[Recipe, ...]  # applied in order, they turn parameters back into initializers
    tensors: tuple[Tensor, ...]
    rewrites: dict[str, int]
    guesses: tuple[str, ...]
    optimize: bool = True  # False where ORT's graph optimizer was seen to break this model
    smallest_batch: int = 1  # 2 where a BatchNorm would normalize a single value of each channel
    couples_examples: bool = False  # the loss of a batch is no mean over its examples
    # The batch size and the size of every other free axis, in two batches that the model is known to take.
    sample_sizes: tuple[tuple[int, int], ...] = ((3, 32), (5, 64))
    prediction: Prediction | None = None  # not with loss graphs alone, nor from release 1
    narrowed: dict[str, int] = {}  # the template's initializers in 16 or 8 bits, with the types that they had
    runtime: str = ""  # the version of ORT that checked it. Release 1 did not record that
    not_portable: str = ""  # why a bundle from release 1 has no portable graph
    files: dict[str, str] = {}  # digests


@dataclass(frozen=True)
class Bundle:
    """A bundle's folder, with its index."""

    folder: Path
    index: Index

    @classmethod
    def open(cls, folder: Path) -> Self:
        return cls(folder, read_document(folder / INDEX, Index, FORMAT, "bundle"))

    @classmethod
    def seal(cls, folder: Path, index: Index) -> Self:
        """Write the index of a folder whose other files are complete."""
        files = {path.name: file_digest(path) for path in sorted(folder.iterdir(), key=str)}
        write_document(folder / INDEX, msgspec.structs.replace(index, files=files))
        return cls.open(folder)

    @property
    def manifest(self) -> Manifest:
        return self.index.manifest

    @property
    def signature(self) -> Signature:
        return self.index.signature

    @property
    def has_built_in_loss(self) -> bool:
        return all(
            term["kind"] in LOSS_KINDS and "function" not in term for term in self.index.settings["loss"]
        )

    @property
    def is_large(self) -> bool:
        return (self.folder / CONSTANTS).stat().st_size >= LARGE_MODEL

    @property
    def digest(self) -> str:
        return hashlib.sha256((self.folder / INDEX).read_bytes()).hexdigest()

    def verify(self, *names: str) -> Self:
        """Refuse damaged files, by default looking at all of them."""
        for name in names or self.index.files:
            if file_digest(self.folder / name) != self.index.files.get(name):
                raise InputError(
                    f"{self.folder / name}: the file is damaged; prepare the bundle again, or restore it"
                )
        return self

    def copy_to(self, folder: Path) -> Self:
        """Copy it into a new folder."""
        folder.mkdir()
        for name in (*self.index.files, INDEX):
            share_file(self.folder / name, folder / name)
        return self.open(folder)

    def with_tokenizer(self, content: str) -> Self:
        """Add a tokenizer to a bundle that no run has yet."""
        (path := self.folder / TOKENIZER).unlink(missing_ok=True)  # it may be linked with another bundle's
        path.write_bytes(content.encode())
        files = self.index.files | {TOKENIZER: file_digest(path)}
        write_document(self.folder / INDEX, msgspec.structs.replace(self.index, files=files))
        return self.open(self.folder)

    def completed(self, schema: Schema) -> Schema:
        """A schema from a run's header or from a server, with the tokenizer that it stands for."""
        if not schema.tokenizer:
            return schema
        content = (self.verify(TOKENIZER).folder / TOKENIZER).read_text(encoding="utf-8")
        if not content.startswith("{"):  # or it would be taken for a path
            raise InputError(f"{self.folder / TOKENIZER}: this is no tokenizer")
        return msgspec.structs.replace(schema, tokenizer=content)

    def check_engine(self, engine: str) -> None:
        if engine == "portable" and self.index.not_portable:
            raise InputError(
                f"the bundle needs the training engine, and cannot use the portable one: "
                f"{self.index.not_portable}. Prepare it again with this fedort, and it can use both"
            )

    def gradient_graph(self, engine: str) -> str:
        """The file that an engine starts from. In release 1, each had its own."""
        return TRAINING_GRAPH if engine == "training" and not self.index.runtime else PORTABLE_GRAPH

    def graph_file(self, name: str, forms: Sequence[Form]) -> str:
        """The file with the first of these forms that the graph has, or else its own."""
        return next((file for form in forms if (file := form_file(form, name)) in self.index.files), name)

    def files_for(self, engine: str, forms: Sequence[Form] = get_args(Form)) -> list[str]:
        """What a device that can use these forms needs beside the index, to train and evaluate."""
        graphs = self.gradient_graph(engine), EVAL_GRAPH
        others = {self.graph_file(name, [form]) for name in graphs for form in forms}
        return [*sorted(others.union(graphs)), CONSTANTS, *self.index.files.keys() & {TOKENIZER}]

    def check_batch(self, size: int, what: str) -> None:
        if size < self.index.smallest_batch:
            raise InputError(
                f"{what} is {size}, and the model's BatchNorm cannot train on one example: it would "
                "normalize a single value for each channel. Make that 2 or more, or set "
                'model.batch_norm = "frozen"'
            )

    def check_schema(self, schema: Schema) -> None:
        what = self.index.prediction
        if schema.scales_target and not (what and what.kind == "values"):
            raise InputError(
                "data.standardize_target, target_mean and target_std need a model whose loss is mse, l1 or "
                "huber, prepared by this fedort. Otherwise the export could not give the target's own units"
            )

    def tensors(self) -> dict[str, Array]:
        return safetensors.numpy.load_file(self.folder / TENSORS)

    def initial_weights(self) -> Weights:
        return self.tensors()["weights"]


def is_bundle(path: Path) -> bool:
    return (path / INDEX).is_file()
