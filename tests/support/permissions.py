"""Who may read a file, as the system itself reports it."""

import ctypes
import re
import stat

from tests.support.systems import IS_WINDOWS

_TRUSTED = {"OW", "BA", "SY"}  # whoever owns it, the administrators and the system
_OWNER_AND_DACL = 0x5


def is_private(path):
    """Whether only its owner, and those who run the machine, have access."""
    if not IS_WINDOWS:
        return stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)
    security, descriptor, text = ctypes.windll.advapi32, ctypes.c_void_p(), ctypes.c_wchar_p()
    read = security.GetNamedSecurityInfoW
    assert not read(str(path), 1, _OWNER_AND_DACL, *[None] * 4, ctypes.byref(descriptor))
    describe = security.ConvertSecurityDescriptorToStringSecurityDescriptorW
    assert describe(descriptor, 1, _OWNER_AND_DACL, ctypes.byref(text), None)
    allowed = set(re.findall(r"\(A;[^)]*;([^;)]+)\)", text.value))
    return bool(allowed) and allowed <= _TRUSTED | {re.match("O:(.*?)D:", text.value)[1]}
