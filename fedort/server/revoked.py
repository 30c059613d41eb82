"""The server's view of which credentials are revoked, reloaded when the files change."""

import logging

from fedort.core.errors import InputError
from fedort.core.files import stamp
from fedort.wire.credentials import Credential
from fedort.wire.revocations import Revocations

log = logging.getLogger(__name__)

_WAY_OUT = "Restore it, or run fedort enroll on the authority's folder, which writes it again"


class Revoked:
    """The revoked serial numbers. The set only grows, so a lost, damaged or older list readmits nobody.

    A server does not start without a sound list, since devices may have been revoked while it was down.
    """

    def __init__(self, credential: Credential) -> None:
        self._files = files = Revocations(credential.path.parent, credential.authorities)
        self._serials: set[int] = set()
        self._seen, self._complaint = self._stamps(), ""
        try:
            self._read()
        except InputError as error:
            raise InputError(
                f"{error}, so revoked devices could join. {_WAY_OUT}. To admit them all instead, remove "
                f"both it and {files.record_path}"
            ) from None

    def __contains__(self, serial: int) -> bool:
        if (stamps := self._stamps()) != self._seen:
            try:
                self._read()
                self._seen, self._complaint = stamps, ""  # a failure may pass, so it is tried again
            except (InputError, OSError) as error:
                if str(error) != self._complaint:
                    log.warning("%s; the earlier revocations stand. %s", error, _WAY_OUT)
                self._complaint = str(error)
        return serial in self._serials

    def _read(self) -> None:
        files = self._files
        self._serials |= files.recorded()
        self._serials |= files.listed().keys()
        log.info("%s: revoked credentials: %d", files.list_path, len(self._serials))
        try:
            files.record(self._serials)
        except OSError as error:
            log.warning(
                "%s: %s, so the next start would not notice if %s were lost. Copy that folder from the "
                "authority's, or let the server write it",
                *(files.record_path, error.strerror, files.list_path.name),
            )

    def _stamps(self) -> list[tuple[int, ...]]:
        return [stamp(self._files.list_path), stamp(self._files.record_path)]
