"""All that differs between operating systems. `posix.py` and `windows.py` define the same names."""

import sys

if sys.platform == "win32":
    from fedort.core.system import windows as system
else:
    from fedort.core.system import posix as system

__all__ = ["system"]
