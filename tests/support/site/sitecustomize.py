"""Loaded by every Python process that the tests start: refuses and records any attempt to leave this machine."""

import os
import sys

LOCAL = ("127.", "::1", "::ffff:127.", "localhost", "0.0.0.0", "::")


def refuse_outside(event, args):
    if event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    host = host.decode() if isinstance(host, bytes) else host
    if host and not host.startswith(LOCAL) and host != os.uname().nodename:
        with open(os.environ["OUTSIDE_LOG"], "a") as log:  # noqa: PTH123
            log.write(f"{sys.argv[0]} {event} {host}\n")
        raise OSError(f"the tests allow no connection to {host}")


if "OUTSIDE_LOG" in os.environ:
    sys.addaudithook(refuse_outside)
