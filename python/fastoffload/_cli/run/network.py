"""What NCCL and gloo must be told about this machine."""

import ipaddress
import os
import socket
from pathlib import Path


def _default_route() -> str | None:
    routes = (line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:])
    return next((name for name, destination, *_ in routes if int(destination, 16) == 0), None)


def _interface_to(host: str) -> str | None:
    import psutil

    family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # It only picks the route, and sends nothing.
        own = probe.getsockname()[0]
    if ipaddress.ip_address(own).is_loopback and host not in ("localhost", address[0]):
        return _default_route()  # Debian maps a machine's own name to 127.0.1.1.
    found = psutil.net_if_addrs().items()
    return next((name for name, each in found if own in (one.address for one in each)), None)


def choose_gloo_interface(master: str) -> None:
    """gloo would listen on the address of this machine's name, which others may not reach."""
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return
    try:
        name = _interface_to(master)
    except OSError:  # The name may resolve only once that machine is up. torchrun waits for it.
        name = _default_route()
    if name:
        os.environ["GLOO_SOCKET_IFNAME"] = name


def avoid_broken_peer_access() -> None:
    """As `accelerate launch` does for RTX 40 cards on an old driver, which would hang."""
    from fastoffload._frontends.accelerate.launch import has_peer_access

    if not has_peer_access():
        for name in ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE"):
            os.environ.setdefault(name, "1")
