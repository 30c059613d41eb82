"""Wrote 1/credentials, with release 1's code. Usage: PYTHONPATH=RELEASE_1 python make_credentials.py FOLDER

The private keys are published with the tests, so never deploy them.
ada and cyd are enrolled, and bob is revoked. `handed-out/bob.pem` is the credential that he still holds.
"""

import shutil
import sys
from datetime import timedelta
from pathlib import Path

from fedort.enrollment import certificates, enroll

DAYS = 7000 * 365

if __name__ == "__main__":
    # An authority normally lasts 20 years, from yesterday. The tests must pass whatever the date.
    certificates._AUTHORITY_DAYS, certificates._CLOCK_SLACK = DAYS, timedelta(days=20 * 365)
    folder = Path(sys.argv[1])
    print(*enroll(folder, ["ada", "bob", "cyd"], days=DAYS), sep="\n")
    (folder / "handed-out").mkdir()
    shutil.copy(folder / "devices" / "bob.pem", folder / "handed-out")
    print(*enroll(folder, revoke=["bob"], days=DAYS), sep="\n")
