"""Diagnoses TLS faults, which gRPC reports in the same way as an outage."""

import socket
import ssl
from typing import TYPE_CHECKING

from fedort.core.errors import InputError
from fedort.wire.address import Address

if TYPE_CHECKING:
    from fedort.wire.credentials import Credential

_SECONDS = 3.0
_WRONG_HOST = (62, 64)  # OpenSSL's codes for a name and an address that the certificate lacks


def check_tls(address: Address, credential: "Credential | None") -> None:
    """Raise if TLS is set up wrongly. Only a handshake is sent, without the device's certificate."""
    host, context = address.host.strip("[]"), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    if credential:
        context.load_verify_locations(cadata=credential.authorities_pem.decode())
    else:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    try:
        with socket.create_connection((host, address.port), _SECONDS) as plain:
            context.wrap_socket(plain, server_hostname=host).close()
    except ssl.SSLCertVerificationError as error:
        assert credential is not None
        way_out = f"its operator must run fedort enroll --host {host}"
        if error.verify_code not in _WRONG_HOST:
            way_out = f"is {credential.path} from this federation?"
        raise InputError(
            f"the server at {address} cannot be trusted: {error.verify_message}; {way_out}"
        ) from None
    except OSError as error:
        if credential and getattr(error, "reason", "") in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            raise InputError(
                f"the server at {address} does not use TLS; start it with --credential"
            ) from None
    else:
        if not credential:
            raise InputError(f"the server at {address} serves enrolled devices; pass yours with --credential")
