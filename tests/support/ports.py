"""Chooses ports for servers that a test starts in other processes."""

import contextlib
import random
import socket

# Below the ephemeral ports of Linux and macOS, any of which a test in another worker may take for a connection, and
# below torch's default of 29500.
PORTS = range(15000, 29000)


def free_port():
    """A port on loopback that nothing listens on, and that the kernel hands to nobody in the meantime."""
    for port in random.SystemRandom().sample(PORTS, 100):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError(f"no free port in {PORTS}")
