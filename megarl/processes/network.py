"""The address on which a process listens."""

import os
import socket

import psutil

from megarl.errors import MegarlError

LOOPBACK = "127.0.0.1"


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
