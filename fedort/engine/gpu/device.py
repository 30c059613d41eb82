"""A GPU, and the table of what differs between the interfaces that reach one."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from onnx import ModelProto

from fedort.engine.gpu import cuda, webgpu, webgpu_faults
from fedort.engine.gpu.adapter import Adapter


@dataclass(frozen=True)
class Api:
    """One of ORT's ways to a GPU. Its name is the one that `--device` and ORT's tensors use."""

    name: str
    adapters: Callable[[], list[Adapter]]  # raises Absent with the reason if there are none
    open_session: Callable[[str | bytes, Any, int], Any]
    tensor_device: Callable[[int], int]  # starts an adapter, and gives the number that its tensors have
    lacks: frozenset[str]  # operators without a kernel, which `rewrites` spells with others
    rounding: float  # of a product's factors, as a share of each
    has_arena: bool = False  # whether a session keeps the memory that it has once used
    spare: Callable[[ModelProto, Any], None] = lambda model, options: None  # sends nodes to the CPU by name


_CUDA = Api("cuda", cuda.adapters, cuda.open_session, cuda.start, cuda.LACKS, rounding=1e-3, has_arena=True)
_WEBGPU = Api(
    "webgpu",
    webgpu.adapters,
    webgpu.open_session,
    webgpu.start,
    webgpu.LACKS,
    rounding=1e-5,
    spare=webgpu_faults.spare,
)
APIS = {api.name: api for api in (_CUDA, _WEBGPU)}
_ALIASES = {"gpu": "cuda"}
_NAME = re.compile(f"({'|'.join([*APIS, *_ALIASES])})(?::([0-9]{{1,4}}))?")


class Gpu(NamedTuple):
    """One adapter of one interface."""

    api: Api
    number: int

    def __str__(self) -> str:
        return f"{self.api.name}:{self.number}"

    @property
    def adapter(self) -> Adapter:
        return self.api.adapters()[self.number]

    def open_session(self, model: str | bytes, options: Any) -> Any:
        return self.api.open_session(model, options, self.number)

    def for_tensors(self) -> tuple[str, int]:
        """The type and number of the device, as ORT takes them for a tensor."""
        return self.api.name, self.api.tensor_device(self.number)


def named_gpu(name: str) -> Gpu | None:
    """The GPU that a name such as `cuda:1` or `webgpu` stands for, if it is such a name."""
    found = _NAME.fullmatch(name)
    return Gpu(APIS[_ALIASES.get(found[1], found[1])], int(found[2] or 0)) if found else None
