"""Ports for programs that bind theirs long after they are started."""

import random
import socket
from pathlib import Path

from megarl.errors import MegarlError

_LOWEST = 10240
_TRIES = 200


class Port:
    """A free port that no other megarl process on this machine takes until `release`, or until we end.

    It lies below the range from which the kernel picks ports for other sockets.
    """

    def __init__(self, host: str) -> None:
        ephemeral = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
        for number in random.SystemRandom().sample(range(_LOWEST, max(ephemeral, 2 * _LOWEST)), _TRIES):
            self.number, self._claim = number, socket.socket(socket.AF_UNIX)
            try:
                self._claim.bind(f"\0megarl-port-{number}")  # an abstract name: a lock with no file
                with socket.socket() as probe:
                    probe.bind((host, number))
                return
            except OSError as error:
                self._claim.close()
                reason = error.strerror
        raise MegarlError(f"found no free port on {host} in {_TRIES} tries: {reason}")

    def release(self) -> None:
        self._claim.close()
