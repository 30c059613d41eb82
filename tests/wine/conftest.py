"""These tests run only from .ci/test-windows, which installs fedort under Wine and names its command."""

import os

collect_ignore_glob = [] if "WINDOWS_FEDORT" in os.environ else ["test_*.py"]
