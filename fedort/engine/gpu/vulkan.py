"""Lists Vulkan's devices, which are WebGPU's adapters on Linux. The plug-in tells nothing of its own."""

import ctypes
from ctypes import byref, c_uint32, c_void_p

from fedort.engine.gpu.adapter import Absent, Adapter

_DISCRETE, _INTEGRATED, _CPU = 2, 1, 4  # of VkPhysicalDeviceType


class _InstanceInfo(ctypes.Structure):
    _fields_ = (("type", c_uint32), ("rest", c_void_p * 7))


class _Properties(ctypes.Structure):
    _fields_ = (
        ("versions", c_uint32 * 4),
        ("type", c_uint32),
        ("name", ctypes.c_char * 256),
        ("limits", ctypes.c_uint64 * 128),
    )


def adapters() -> list[Adapter]:
    """The devices in the order that the plug-in gives them: discrete, integrated, and then software."""
    try:
        loader = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        raise Absent("libvulkan.so.1 was not found; install Vulkan's loader, such as libvulkan1") from None
    instance, handles, count = c_void_p(), (c_void_p * 64)(), c_uint32(64)
    if loader.vkCreateInstance(byref(_InstanceInfo(type=1)), None, byref(instance)):
        return []
    failed = loader.vkEnumeratePhysicalDevices(instance, byref(count), handles) < 0
    devices = [_Properties() for _ in range(0 if failed else count.value)]
    for handle, device in zip(handles, devices, strict=False):
        loader.vkGetPhysicalDeviceProperties(c_void_p(handle), byref(device))
    loader.vkDestroyInstance(instance, None)
    devices.sort(key=lambda device: {_DISCRETE: 0, _INTEGRATED: 1, _CPU: 2}.get(device.type, 3))
    return [Adapter(device.name.decode(), is_software=device.type == _CPU) for device in devices]
