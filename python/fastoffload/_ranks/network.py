"""The network interface that gloo listens on.

By default it takes the address of the host's name, which Debian and Ubuntu map to 127.0.1.1. No
other machine can reach that, so a job that runs on NCCL alone would fail in the engine's own group.
"""

import ipaddress
import os
import socket
from typing import Any

_VARIABLE = "GLOO_SOCKET_IFNAME"


def _address_towards(host: str) -> str:
    """This machine's, on the route to `host`. Empty if that is loopback, or there is none."""
    try:
        family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # This sends nothing. It only asks the kernel for the route.
            address: str = probe.getsockname()[0]
    except OSError:
        return ""
    return "" if ipaddress.ip_address(address).is_loopback else address


def _interface_of(address: str) -> str | None:
    import psutil

    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return str(name)
    return None


def choose_gloo_interface(store: Any, rank: int, size: int) -> None:
    """On every rank, and it may wait for them. It acts only where gloo's default cannot work."""
    host = socket.gethostname()
    mine = _address_towards(os.environ.get("MASTER_ADDR", "localhost"))
    store.set(f"fastoffload/address/{rank}", f"{host} {mine}")
    if _VARIABLE in os.environ or _address_towards(host):
        return
    rows = [store.get(f"fastoffload/address/{other}").decode().split(" ") for other in range(size)]
    elsewhere = [address for name, address in rows if name != host]
    if elsewhere:
        # The master may reach itself by loopback. It then takes the route to another machine.
        address = mine or next((_address_towards(each) for each in elsewhere if each), "")
        if interface := _interface_of(address):
            os.environ[_VARIABLE] = interface
