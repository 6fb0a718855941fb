"""How this machine's GPUs are connected to RAM and to each other, from nvidia-smi and sysfs."""

import re
import subprocess
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_ADDRESS = r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"
_GENERATIONS = {"5.0": 2, "8.0": 3, "16.0": 4, "32.0": 5, "64.0": 6}  # By GT/s.
_TIMEOUT_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Slot:
    address: str
    uplink: str  # The CPU's port that its copies go through.
    generation: int | None  # None where a virtual machine or WSL2 hides it.
    lanes: int | None
    most_lanes: int | None  # That the card could use.

    @property
    def link(self) -> str | None:
        return f"{self.generation}x{self.lanes}" if self.generation and self.lanes else None


@dataclass(frozen=True, slots=True)
class Topology:
    slots: list[Slot]
    has_nvlink: bool

    @property
    def slowest_link(self) -> str | None:
        known = [slot for slot in self.slots if slot.link]
        slowest = min(known, key=lambda s: (s.lanes or 0) << (s.generation or 0), default=None)
        return slowest.link if slowest else None

    @property
    def gpus_per_switch(self) -> int:
        return max(Counter(slot.uplink for slot in self.slots).values(), default=1)


@cache
def _ask(*arguments: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        command = ["nvidia-smi", *arguments]
        return subprocess.check_output(
            command, stderr=subprocess.DEVNULL, text=True, timeout=_TIMEOUT_SECONDS
        )
    return ""


def _first_word(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip().partition(" ")[0]
    return ""


def _lanes(path: Path) -> int | None:
    text = _first_word(path)
    return int(text) if text.isdecimal() and 0 < int(text) <= 32 else None


def _slot(address: str, sys_root: Path) -> Slot:
    """Its narrowest and slowest hop. The current speed is no guide: an idle GPU lowers it."""
    gpu = (sys_root / "bus/pci/devices" / address).resolve()
    hops = [hop for hop in (gpu, *gpu.parents) if re.fullmatch(_ADDRESS, hop.name)]
    # A hypervisor's make-believe ports say 2.5 GT/s and one lane, which is left out.
    speeds = {hop: _GENERATIONS.get(_first_word(hop / "max_link_speed")) for hop in hops}
    widths = (_lanes(hop / "current_link_width") for hop in hops if speeds[hop])
    generation = min(filter(None, speeds.values()), default=None)
    lanes = min(filter(None, widths), default=None)
    return Slot(address, hops[-1].name, generation, lanes, _lanes(gpu / "max_link_width"))


def detect(uuids: Collection[str] | None = None, sys_root: Path = Path("/sys")) -> Topology:
    """Of the GPUs with those UUIDs, or of all. It has no slots if nvidia-smi does not answer."""
    listing = _ask("--query-gpu=index,uuid,pci.bus_id", "--format=csv,noheader").lower()
    rows = re.findall(rf"^(\d+), gpu-(\S+), \w*({_ADDRESS})$", listing, re.MULTILINE)
    used = {int(index): where for index, uuid, where in rows if uuids is None or uuid in uuids}
    matrix = _ask("topo", "-m") if len(used) > 1 else ""
    cells = {int(i): row.split() for i, row in re.findall(r"^GPU(\d+)(.*)", matrix, re.MULTILINE)}
    pairs = ["".join(cells.get(a, [])[b : b + 1]) for a in used for b in used if a != b]
    has_nvlink = bool(pairs) and all(cell.startswith("NV") for cell in pairs)
    return Topology([_slot(where, sys_root) for where in used.values()], has_nvlink)
