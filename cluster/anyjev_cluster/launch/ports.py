"""Ports for servers that bind them some seconds later, in another process."""

import random
import socket
from collections.abc import Iterable
from contextlib import suppress

from anyjev_core.api.errors import SetupError

# A port that the system chose for 0 may be chosen again, for any of the sockets that Ray opens as it starts.
# These lie below the system's range, and above that of Ray's workers.
_NEVER_GIVEN_OUT = range(20_000, 24_000)


def check_port(host: str, port: int, flags: str = "--port or --host") -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, OverflowError) as error:
        reason = str(getattr(error, "strerror", "there is no such port")).partition(" (")[0].lower()
        raise SetupError(f"cannot listen on {host}:{port}: {reason}; choose another {flags}") from None


def free_port(preferred: Iterable[int] = ()) -> int:
    """On loopback: the first of `preferred` that is free, or else any."""
    for ports in (preferred, random.SystemRandom().sample(_NEVER_GIVEN_OUT, 100)):
        for port in ports:
            with suppress(SetupError):
                check_port("127.0.0.1", port)
                return port
    raise SetupError("cannot listen on any port of 127.0.0.1; check that the loopback interface is up")
