"""Questions that one rank puts to another, which a thread of that rank answers at any time.

A collective would need the other rank to make the same call. Code that runs on rank 0 alone, as
logging and saving do, could then wait for ever. Only ranks that know the job's secret are answered.
"""

from __future__ import annotations

import hmac
import os
import secrets
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastoffload._system.threads import starting_thread

_REQUEST = struct.Struct("32s6q")  # The secret, the asker's count of meetings, a topic, 4 numbers.
_ERROR = struct.Struct("256s")  # Empty before an answer.
_SLICE_SECONDS = 1.0
PROGRESS = 0  # A topic. The others are the serial numbers of engines.


class Address(NamedTuple):
    family: socket.AddressFamily
    name: Any
    secret: bytes


def _listen(*, across_machines: bool) -> socket.socket:
    if not across_machines:
        return socket.create_server(f"\0fastoffload-{secrets.token_hex()}", family=socket.AF_UNIX)
    master = os.environ.get("MASTER_ADDR") or socket.gethostname()
    family, kind, _, _, target = socket.getaddrinfo(master, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # This sends nothing, and chooses the interface that leads there.
        return socket.create_server((probe.getsockname()[0], 0), family=family)


def _receive(link: socket.socket, into: memoryview, on_silence: Callable[[], object]) -> None:
    while into:
        if not wait([link], _SLICE_SECONDS):
            on_silence()
        elif count := link.recv_into(into):
            into = into[count:]
        else:
            raise ConnectionError("it has closed the connection")


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


class Requests:
    """`catch_up` gets the asker's count of meetings, and returns once this rank is as far."""

    def __init__(self, catch_up: Callable[[int], None], *, across_machines: bool) -> None:
        self.last_busy = 0.0  # When it last answered about more than this rank's progress.
        self._catch_up = catch_up
        self._replying, self._is_open = threading.Lock(), True
        self._topics: dict[int, weakref.WeakMethod[Callable[..., Tensor]]] = {}
        self._listener = _listen(across_machines=across_machines)
        os.register_at_fork(after_in_child=self._listener.close)
        name = self._listener.getsockname()
        self.address = Address(self._listener.family, name, secrets.token_bytes(32))
        with starting_thread("answering the other ranks"):
            threading.Thread(target=self._accept, name="fo-requests", daemon=True).start()

    def serve(self, topic: int, answer: Callable[..., Tensor]) -> None:
        """For as long as the object of this method lives."""
        self._topics[topic] = weakref.WeakMethod(answer)

    def close(self) -> None:
        """Before the interpreter ends, which would abort on a thread that is inside torch."""
        self._is_open = False
        self._replying.acquire(timeout=_SLICE_SECONDS)
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()  # Only this tells those that wait to be accepted.

    def _accept(self) -> None:
        while self._is_open:
            with suppress(OSError, struct.error), self._listener.accept()[0] as link:
                link.settimeout(_SLICE_SECONDS)  # A stranger must not hold up the ranks.
                secret, *question = _REQUEST.unpack(link.recv(_REQUEST.size))
                is_ours = hmac.compare_digest(secret, self.address.secret)
                if is_ours and self._replying.acquire(blocking=False):  # Unless it is closed.
                    try:
                        link.settimeout(None)
                        self._reply(link, *question)
                    finally:
                        self._replying.release()

    def _reply(self, link: socket.socket, meetings: int, topic: int, *numbers: int) -> None:
        try:
            self._catch_up(meetings)
            if not (topic in self._topics and (answer := self._topics[topic]())):
                raise LookupError("it has released the model")
            values = answer(*numbers)
        except Exception as error:
            link.sendall(_ERROR.pack((str(error) or repr(error)).encode(errors="replace")))
        else:
            link.sendall(_ERROR.pack(b""))
            link.sendall(_bytes_of(values))
            if topic != PROGRESS:
                self.last_busy = time.monotonic()


def ask(address: Address, out: Tensor, on_silence: Callable[[], object], *question: int) -> None:
    """Fill `out`, or raise OSError."""
    with socket.socket(address.family) as link:
        link.connect(address.name)
        link.sendall(_REQUEST.pack(address.secret, *question))
        _receive(link, memoryview(error := bytearray(_ERROR.size)), on_silence)
        if any(error):
            raise OSError(error.rstrip(b"\0").decode(errors="replace"))
        _receive(link, _bytes_of(out), on_silence)
