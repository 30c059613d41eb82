"""The keys that devices have registered by invitation, and the check of the requests that they sign."""

import logging
import secrets
import time
from datetime import UTC, datetime

import msgspec
from cryptography.hazmat.primitives.asymmetric import ec

from fedort.core.errors import InputError
from fedort.core.files import lock, replacing
from fedort.server.admission import Admission, Code, Denied, Peer
from fedort.wire import federation_pb2 as pb
from fedort.wire.invitations import Invitation
from fedort.wire.renewal import DAY_SECONDS, Renewing
from fedort.wire.signatures import CURVE, Signature

log = logging.getLogger(__name__)

KEYS = "keys"  # a folder beside the server's credential
_CHALLENGE_SECONDS = 30.0  # for which one is handed out. It is accepted for as long again


class _Registered(msgspec.Struct, frozen=True):
    """The content of a key's file, which is named by its invitation's serial number."""

    name: str
    public_key: bytes
    expires: float


class Keys:
    """Keeps a file for each invitation that has been used. Servers that share the folder agree on them."""

    def __init__(self, credential: Renewing, admission: Admission) -> None:
        self._credential, self._admission = credential, admission
        self._folder = credential.latest.path.parent / KEYS
        self._known: dict[int, _Registered] = {}
        self._challenges: dict[str, tuple[float, set[str]]] = {}  # when each was made, and its used nonces
        try:
            self._folder.mkdir(exist_ok=True)
            lock(self._folder / "lock").close()
        except OSError as error:
            raise InputError(
                f"{self._folder}: {error.strerror}. With --web, the server keeps invited devices' keys there"
            ) from None

    def redeem(self, request: pb.RedeemRequest) -> pb.Identity:
        """Register the key, durably, unless the invitation has been used for another."""
        try:
            invitation = Invitation.verified(request.invitation, self._credential.latest.authorities)
        except InputError as error:
            raise Denied(Code.UNAUTHENTICATED, "invitation", str(error)) from None
        name, serial, now = invitation.name, invitation.serial, time.time()
        try:
            ec.EllipticCurvePublicKey.from_encoded_point(CURVE, request.public_key)
        except ValueError:
            raise Denied(Code.INVALID_ARGUMENT, "malformed", "the key is no point on P-256") from None
        with lock(self._folder / "lock"):
            stored = self._find(serial)
            key = stored or _Registered(name, request.public_key, now + invitation.days * DAY_SECONDS)
            if key.public_key != request.public_key:
                used = f"the invitation of {name} has been used already. If not by you, have it revoked"
                raise Denied(Code.UNAUTHENTICATED, "invitation", used)
            if not stored and now > invitation.expires:
                expired = f"the invitation of {name} has expired; ask for another"
                raise Denied(Code.UNAUTHENTICATED, "invitation", expired)
            self._admission.check_credential(_peer(serial, key))
            if not stored:
                with replacing(self._folder / f"{serial}.json") as file:
                    file.write(msgspec.json.encode(key))
                log.info("%s has registered a key by invitation", name)
        return pb.Identity(client_id=name, key_id=str(serial), expires=key.expires)

    def challenge(self) -> str:
        """The text for devices to sign from now on. It is random, so no other server would accept it."""
        now = time.monotonic()
        if all(now - made > _CHALLENGE_SECONDS for made, _ in self._challenges.values()):
            self._challenges = {
                text: self._challenges[text] for text in filter(self._is_fresh, self._challenges)
            }
            self._challenges[secrets.token_hex(16)] = now, set()
        return next(reversed(self._challenges))

    def screen(self, signature: Signature | None) -> set[str]:
        """Refuse what can be refused before the body is read. Returns the challenge's used nonces."""
        if signature is None:
            raise Denied(
                Code.UNAUTHENTICATED, "unsigned", "this server needs an invitation; ask its operator"
            )
        if self._find(signature.key_id) is None:
            raise Denied(
                Code.UNAUTHENTICATED, "unknown", "the server does not know this key; ask for an invitation"
            )
        if not self._is_fresh(signature.challenge):
            raise Denied(Code.UNAVAILABLE, "challenge", "sign the request with the new challenge")
        return self._challenges[signature.challenge][1]

    def claimed(self, signature: Signature) -> Peer:
        """Whose key a screened request names, which proves nothing yet."""
        return _peer(signature.key_id, self._known[signature.key_id])

    def verify(self, signature: Signature, digest: bytes, used: set[str]) -> Peer:
        """Who has signed the request with this digest. Each nonce serves once."""
        key = self._known[signature.key_id]
        if not signature.is_by(ec.EllipticCurvePublicKey.from_encoded_point(CURVE, key.public_key), digest):
            raise Denied(Code.PERMISSION_DENIED, "signature", "the request's signature is wrong")
        if signature.nonce in used:  # which a browser may do by itself, when a connection breaks
            raise Denied(Code.UNAVAILABLE, "replay", "the request has been made before; sign it anew")
        used.add(signature.nonce)
        return _peer(signature.key_id, key)

    def _is_fresh(self, challenge: str) -> bool:
        entry = self._challenges.get(challenge)
        return entry is not None and time.monotonic() - entry[0] < 2 * _CHALLENGE_SECONDS

    def _find(self, serial: int) -> _Registered | None:
        if serial not in self._known and (path := self._folder / f"{serial}.json").exists():
            try:
                self._known[serial] = msgspec.json.decode(path.read_bytes(), type=_Registered)
            except msgspec.DecodeError:
                log.warning("%s is damaged; restore it, or invite its device again", path)
                raise Denied(Code.UNAUTHENTICATED, "unknown", "the server has lost this key") from None
        return self._known.get(serial)


def _peer(serial: int, key: _Registered) -> Peer:
    return Peer(key.name, serial, datetime.fromtimestamp(key.expires, UTC))
