"""Any maker's GPU, through the WebGPU plug-in for stock onnxruntime."""

import os
import sys
from functools import cache
from typing import Any

from onnx import parser

from fedort.core.errors import InputError
from fedort.engine import wheels
from fedort.engine.gpu import vulkan
from fedort.engine.gpu.adapter import Absent, Adapter
from fedort.engine.runtime import VERSION, in_turn, ort, session_on, session_options, take_turns

PROVIDER = "WebGpuExecutionProvider"
ALLOW_SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"  # the plug-in's own switch
LACKS = frozenset(
    {
        "BitShift",
        "BitwiseXor",
        "ConstantOfShape",
        "IsNaN",
        "LogSoftmax",
        "MaxPool.Indices",
        "Or",
        "Sign",
        "Size",
        "Sum",
        "BatchNormalization.Matrix",
    }
)

_OLDEST = (1, 32)  # before it, Python could not read or write a tensor there
_SOFTWARE_DRIVERS = "*lvp*,*swiftshader*"
_NOTHING = '<ir_version: 8, opset_import: ["" : 18]> start (float[1] x) => (float[1] y) { y = Neg(x) }'
_started: dict[int, Any] = {}  # a process has one adapter, for as long as some session has it


@cache
def adapters() -> list[Adapter]:
    offered = _offered()
    if sys.platform == "linux":
        found = vulkan.adapters()
    else:  # where ORT's own list of hardware has the GPUs
        gpus = (entry.device for entry in offered if entry.device.type == ort.OrtHardwareDeviceType.GPU)
        found = [Adapter(gpu.metadata.get("Description", gpu.vendor)) for gpu in gpus]
    if not found or not offered:
        raise Absent("WebGPU finds no adapter; install the GPU's driver, on Linux with its part for Vulkan")
    slow = f"it runs on the CPU, far more slowly than --device cpu. To test with it, set {ALLOW_SOFTWARE}=1"
    is_allowed = os.environ.get(ALLOW_SOFTWARE) == "1"
    return [a._replace(unfit=slow) if a.is_software and not is_allowed else a for a in found]


@cache
def _offered() -> list[Any]:
    """Register the plug-in, and return ORT's entries for it."""
    way_out = wheels.install_command("webgpu")
    if VERSION < _OLDEST:
        raise Absent(f"onnxruntime {ort.__version__} here is too old for WebGPU. Run: {way_out}")
    try:
        plug_in = wheels.import_runtime("onnxruntime_ep_webgpu")
    except ImportError:
        raise Absent(f"the WebGPU plug-in is not installed. Run: {way_out}") from None
    take_turns()
    # Without this, it offers nothing where ORT sees no GPU itself, as in a container without /sys/class/drm.
    given, os.environ[ALLOW_SOFTWARE] = os.environ.get(ALLOW_SOFTWARE, "0"), "1"
    ort.set_default_logger_severity(3)  # or it warns of that
    ort.register_execution_provider_library("webgpu", plug_in.get_library_path())
    os.environ[ALLOW_SOFTWARE] = given
    return [entry for entry in ort.get_ep_devices() if entry.ep_name == PROVIDER]


@in_turn
def open_session(model: str | bytes, options: Any, number: int) -> Any:
    if _started and number not in _started:
        raise InputError(f"this process already uses webgpu:{min(_started)}, and can have only one adapter")
    if not adapters()[
        number
    ].is_software:  # the plug-in would pass over a GPU that is too old for one that is
        os.environ.setdefault("VK_LOADER_DRIVERS_DISABLE", _SOFTWARE_DRIVERS)
    # With channels last, version 0.5 convolves six input channels wrongly, and says nothing.
    options.add_provider_for_devices(_offered()[:1], {"adapterIndex": str(number), "preferredLayout": "NCHW"})
    return session_on(PROVIDER, model, options, is_added=True)


@in_turn
def start(number: int) -> int:
    if number not in _started:
        _started[number] = open_session(
            parser.parse_model(_NOTHING).SerializeToString(), session_options(1), number
        )
    return 0
