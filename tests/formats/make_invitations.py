"""Wrote 2/invitations. Usage: python -m tests.formats.make_invitations FOLDER

The private keys are published with the tests, so never deploy them.
ada has used her link, and her key is in `ada/`. bob has not used his, and cyd's is revoked.
"""

import sys
from datetime import timedelta
from pathlib import Path

import fedort
from fedort.core.files import scratch_folder
from fedort.enrollment import certificates
from fedort.enrollment.enroll import enroll
from tests.formats.make_credentials import DAYS

if __name__ == "__main__":
    certificates._AUTHORITY_DAYS, certificates._CLOCK_SLACK = DAYS, timedelta(days=20 * 365)
    folder, stored = Path(sys.argv[1]), Path(__file__).with_name("2")
    options = {"invite": "http://localhost", "days": DAYS, "invitation_days": DAYS}
    lines = list(enroll(folder / "credentials", ["ada", "bob", "cyd"], **options))[-3:]
    for line in lines:
        (folder / f"{line[:3]}.txt").write_text(line[line.index("#") :])
    list(enroll(folder / "credentials", revoke=["cyd"], days=DAYS))
    ports = {"listen": "127.0.0.1:0", "web": "127.0.0.1:0", "credential": folder / "credentials/server.pem"}
    experiment = fedort.Experiment.load(stored / "experiment.toml", {"round.clients": 1})
    with scratch_folder() as run, fedort.Server(experiment, run, **ports) as server:
        link = server.web_url + (folder / "ada.txt").read_text()
        fedort.Client(link, stored / "clients/ada.npz", state_dir=folder / "ada").check()
