"""Follows a credential's file, so that a renewed one is used without a restart."""

import logging
import math
import time
from datetime import UTC, datetime, timedelta

from fedort.core.errors import InputError
from fedort.core.files import stamp
from fedort.wire.credentials import Credential

log = logging.getLogger(__name__)

NOTICE = timedelta(days=30)  # before a credential expires, during which there is a warning each day
DAY_SECONDS = 86_400


class Renewing:
    """The newest sound credential that a file has held."""

    def __init__(self, credential: Credential) -> None:
        self.latest, self._stamp = credential, stamp(credential.path)
        self._warned = -math.inf

    def current(self) -> Credential:
        """Look at the file again, and warn if the credential will soon expire."""
        if (found := stamp(self.latest.path)) != self._stamp:
            self._stamp = found
            self._reload()
        credential, now = self.latest, time.monotonic()
        if timedelta() < credential.expiry - datetime.now(UTC) < NOTICE and now > self._warned + DAY_SECONDS:
            self._warned = now
            log.warning(
                "%s expires on %s. Replace it with one from fedort enroll --renew, which needs no restart",
                *(credential.path, f"{credential.expiry:%Y-%m-%d}"),
            )
        return credential

    def _reload(self) -> None:
        old = self.latest
        try:
            new = Credential.load(old.path)
            if new.name != old.name:
                raise InputError(f"{old.path}: the new credential is that of {new.name}, not {old.name}")
            if not old.date_fault:
                new.check_dates()
        except InputError as error:
            log.warning("%s; the earlier credential stays in use", error)
            return
        if (new.certificate, new.authorities) != (old.certificate, old.authorities):
            self.latest, self._warned = new, -math.inf
            log.info("%s: using the new credential, valid until %s", new.path, f"{new.expiry:%Y-%m-%d}")
