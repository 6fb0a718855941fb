"""What the doctor reports, and how the core's errors and fallbacks become that."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from fastoffload import errors


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    status: Literal["ok", "warning", "blocker"]
    detail: str
    remedy: str | None = None


_REBUILD = "In the source folder, run scripts/install_system_packages.sh && pip install ."
# For the core's messages that have no remedy of their own, by a phrase in them.
_REMEDIES = {
    "without liburing": _REBUILD,
    "without libnuma": _REBUILD,
    "uses threads": "In Docker, use a seccomp profile that allows io_uring. Elsewhere, use Linux "
    "5.6 or later with kernel.io_uring_disabled=0.",
    "NUMA": "With several sockets, allow NUMA calls: in Docker, --cap-add SYS_NICE.",
    "huge pages": "Write madvise to /sys/kernel/mm/transparent_hugepage/enabled.",
    "not pinned": "Raise `ulimit -l`. WSL2 limits pinning whatever that is.",
    "preallocate": "Choose ext4 or XFS on a local SSD.",
}


def _from_message(check: str, status: Literal["warning", "blocker"], message: str) -> Finding:
    message = message.removeprefix("fastoffload: ")
    for phrase, remedy in _REMEDIES.items():
        if status == "warning" and phrase in message:
            return Finding(check, status, message, remedy)
    for separator in ("; ", ". "):
        detail, _, remedy = message.rpartition(separator)
        if detail:
            return Finding(check, status, detail, f"{remedy[0].upper()}{remedy[1:].rstrip('.')}.")
    return Finding(check, status, message, "Look the message up in docs/troubleshooting.md.")


def attempt(check: str, action: Callable[[], str]) -> list[Finding]:
    """What `action` says it did, or else each fallback that it took and the error that ended it.

    A fallback that an earlier attempt took is not repeated.
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", errors.FallbackWarning)
        try:
            outcome = Finding(check, "ok", action())
        except errors.FastOffloadError as error:
            outcome = _from_message(check, "blocker", str(error))
    fallbacks = [_from_message(check, "warning", str(warning.message)) for warning in caught]
    return fallbacks if fallbacks and outcome.status == "ok" else [*fallbacks, outcome]
