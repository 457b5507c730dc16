"""Choosing the address and the port on which a process listens."""

import os
import random
import socket
from pathlib import Path

import psutil

from megarl.errors import MegarlError

LOOPBACK = "127.0.0.1"
_LOWEST_PORT = 10240
_PORT_TRIES = 200


def address_towards(peer: str) -> str:
    """This machine's address on the route to `peer`, or on the interface in `GLOO_SOCKET_IFNAME`."""
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        for address in psutil.net_if_addrs().get(interface, []):
            if address.family == socket.AF_INET:
                return address.address
        raise MegarlError(f"GLOO_SOCKET_IFNAME is {interface}, but no such interface has an IPv4 address")
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((peer, 1))  # chooses a route, and sends nothing
            return str(probe.getsockname()[0])
    except OSError as error:
        raise MegarlError(f"there is no route to {peer}: {error}") from None


def gloo_settings(host: str) -> dict[str, str]:
    """The environment that makes gloo listen on `host`, and not on the address of the machine's name."""
    if host == LOOPBACK:
        return {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            return {"GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", name)}
    raise MegarlError(f"no network interface has the address {host}")


class Port:
    """A free port, or `count` in a row from `number`, reserved for a server that binds only seconds later.

    Two things keep it free meanwhile. It lies below the ephemeral range, from which the kernel picks ports
    for other sockets. And other megarl processes respect a lock on it, held until `release` or until we end.
    """

    def __init__(self, host: str, count: int = 1) -> None:
        ephemeral = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
        candidates = range(_LOWEST_PORT, max(ephemeral, 2 * _LOWEST_PORT) - count + 1)
        for number in random.SystemRandom().sample(candidates, _PORT_TRIES):
            self.number, self._claims = number, [socket.socket(socket.AF_UNIX) for _ in range(count)]
            try:
                for port, claim in enumerate(self._claims, start=number):
                    claim.bind(f"\0megarl-port-{port}")  # an abstract socket: a lock with no file
                    with socket.socket() as probe:
                        probe.bind((host, port))
                return
            except OSError as error:
                self.release()
                reason = error.strerror
        raise MegarlError(f"found no free port on {host} in {_PORT_TRIES} tries: {reason}")

    def release(self) -> None:
        for claim in self._claims:
            claim.close()
