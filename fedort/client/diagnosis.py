"""Diagnoses faults of TLS, of a proxy and of the clock, which gRPC reports in the same way as an outage."""

import ssl

from fedort.client.route import Route
from fedort.core.errors import InputError

_SECONDS = 3.0
_WRONG_HOST = (62, 64)  # OpenSSL's codes for a name and an address that the certificate lacks,
_WRONG_DATE = (9, 10)  # and for one that is not yet valid, or no longer


def check_tls(route: Route) -> str | None:
    """Raise if the way to the server is set up wrongly. A wrong date may pass, so it is returned instead.

    Only a handshake is sent, without the device's certificate.
    """
    address, credential = route.address, route.credential()
    host, context = address.host.strip("[]"), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    if credential:
        context.load_verify_locations(cadata=credential.authorities_pem.decode())
    else:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    try:
        with route.connect(_SECONDS) as plain:
            context.wrap_socket(plain, server_hostname=host).close()
    except ssl.SSLCertVerificationError as error:
        from fedort.wire.credentials import clock_reading

        assert credential is not None
        distrust = f"the server at {address} cannot be trusted: {error.verify_message}"
        if error.verify_code in _WRONG_DATE:
            return f"{distrust}, and {clock_reading()}; if so, the server's credential must be renewed"
        way_out = f"its operator must run fedort enroll --host {host}"
        if error.verify_code not in _WRONG_HOST:
            way_out = f"is {credential.path} from this federation?"
        raise InputError(f"{distrust}; {way_out}") from None
    except OSError as error:
        if credential and getattr(error, "reason", "") in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            raise InputError(
                f"the server at {address} does not use TLS; start it with --credential"
            ) from None
    else:
        if not credential:
            raise InputError(f"the server at {address} serves enrolled devices; pass yours with --credential")
    return None
