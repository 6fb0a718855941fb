"""A job on a machine, and what is forecast for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fastoffload._planning import hardware
from fastoffload._planning.hardware import CARDS, NO_GPU
from fastoffload._planning.layout import Plan, Tier
from fastoffload._planning.traffic import Links, Speeds

USUAL_SEQ_LEN = 1024


@dataclass(frozen=True, kw_only=True, slots=True)
class Rates:
    """Named as the flags are, in TFLOP/s, GB/s and Gparam/s."""

    gpu_tflops: float
    link_rate: float
    reduction_rate: float
    disk_rate: float
    cpu_adam_rate: float
    gpu_adam_rate: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Scenario:
    """Fields are named as the flags are. A limit of None is not known, and so not checked."""

    dtype: str
    optimizer: str
    batch: int
    seq_len: int
    accumulate: int
    gradient_checkpointing: bool
    evaluate: bool
    loop: str  # "trainer" or "manual".

    gpu: str
    gpus: int
    share_gpu: bool
    pcie: str | None  # As "4x8". None: the best that the card can do.
    gpus_per_switch: int
    nvlink: bool
    machines: int
    ram: int | None
    disk_free: int | None
    process_memory: int | None  # None: the usual.

    swap_dir: tuple[str, ...]
    host_memory: int | str
    gpu_memory: int | str
    activation_memory: int | str
    tile_above: int | str
    moments: str
    master_weights: bool
    micro_batch_group: int | str
    update_in_backward: bool
    threads: int

    card_nbytes: int | None
    ram_in_use: int  # By other programs.
    known_card: Mapping[str, float]  # Fields of a Card, in place of the listed ones.
    known_rates: Mapping[str, float]

    @property
    def on_gpu(self) -> bool:
        return self.gpu != NO_GPU

    @property
    def card(self) -> hardware.Card:
        figures: dict[str, Any] = dict(self.known_card)
        return replace(CARDS[self.gpu], **figures)

    @property
    def switch_sharers(self) -> int:
        """The GPUs that divide one link to RAM."""
        return min(self.gpus_per_switch, self.gpus // self.sharers)

    @property
    def ranks(self) -> int:
        return self.gpus * self.machines

    @property
    def asked_group(self) -> int | None:
        """None if the engine chooses. Only Trainer forms groups, and only a GPU is measured."""
        if self.loop != "trainer" or self.accumulate == 1:
            return 1
        if isinstance(self.micro_batch_group, int):
            return min(self.micro_batch_group, self.accumulate)
        return None if self.on_gpu else 1

    @property
    def sharers(self) -> int:
        """The ranks that compute on one device."""
        return self.gpus if self.share_gpu or not self.on_gpu else 1

    @property
    def process_nbytes(self) -> int:
        """The RAM that each rank needs for itself."""
        if self.process_memory is not None:
            return self.process_memory
        if not self.on_gpu:
            return hardware.CPU_PROCESS_NBYTES
        return hardware.PROCESS_NBYTES + hardware.NCCL_NBYTES * (self.ranks > 1)

    @property
    def rates(self) -> Rates:
        card = self.card
        peak = card.fp32_tflops if self.dtype == "fp32" else card.tflops
        slot = min(card.link_rate, hardware.pcie_rate(self.pcie)) if self.pcie else card.link_rate
        link = self.known_rates.get("link_rate", slot)
        reduction = hardware.NVLINK_RATE if self.nvlink else link * hardware.REDUCTION_SHARE
        if self.machines > 1:
            reduction = min(reduction, hardware.NETWORK_RATE * self.sharers / self.gpus)
        per_parameter = hardware.GPU_UPDATE_NBYTES[self.moments][self.dtype]
        assumed = {
            "gpu_tflops": peak * hardware.SUSTAINED_SHARE,
            "link_rate": link,
            "reduction_rate": reduction,
            "disk_rate": hardware.DISK_RATE * max(len(self.swap_dir), 1),
            "cpu_adam_rate": hardware.cpu_adam_rate(self.gpus * self.threads),
            "gpu_adam_rate": card.memory_rate / per_parameter,
        }
        return Rates(**{**assumed, **self.known_rates})

    @property
    def has_peer_access(self) -> bool:
        return self.machines == 1 and (self.nvlink or self.share_gpu or self.card.has_peer_access)

    @property
    def speeds(self) -> Speeds:
        rates, devices = self.rates, self.gpus // self.sharers
        links = Links(devices, self.switch_sharers, self.nvlink)
        assumed = links.speeds(self.card, rates.link_rate)
        return assumed._replace(
            reduction=devices * rates.reduction_rate,
            disk=rates.disk_rate,
            cpu=rates.cpu_adam_rate * hardware.CPU_UPDATE_NBYTES,
        )


@dataclass(frozen=True, slots=True)
class Work:
    flops: int
    operations: int

    def __mul__(self, times: int) -> "Work":
        return Work(self.flops * times, self.operations * times)


def group_surplus(size: int, waiting: int, extra: int) -> int:
    """Over one pass's bytes: while one micro-batch peaks, the others wait between two blocks."""
    return (size > 1) * ((size - 1) * waiting + extra)


@dataclass(frozen=True, slots=True)
class Workload:
    """One rank's forward and backward pass over one micro-batch."""

    # As the pass goes on: the bytes of gradients made so far, and the most held beside them.
    profile: Sequence[tuple[int, int]]
    waiting: int  # The most that it holds between two blocks.
    forward: Work
    backward: Work
    untraced: str | None = None  # Why a formula stood in for a trace.
    movable: int = 0  # Of what it holds at its peak: the part that could be offloaded.
    recounted: int = 0  # The rest of what it offloads, which is back or gone by then.
    tiled: tuple[str, ...] = ()  # What is computed in tiles.

    def peak_with(self, in_flight: int) -> int:
        """Beside the weights, if up to `in_flight` bytes of gradients have yet to leave."""
        return max(held + min(made, in_flight) for made, held in self.profile)

    @property
    def activation_nbytes(self) -> int:
        return self.peak_with(0)

    def in_group(self, size: int, extra: int) -> "Workload":
        """With the memory of the whole group, and still the work of one micro-batch."""
        more = group_surplus(size, self.waiting, extra)
        profile = [(made, held + more) for made, held in self.profile]
        return replace(self, profile=profile, movable=size * self.movable)


def workload_by_formula(
    scenario: Scenario, parameters: int, width: int, layers: int, vocabulary: int, why: str
) -> Workload:
    """For a dense transformer whose attention keeps no square matrix."""
    tokens, itemsize = scenario.batch * scenario.seq_len, 4 if scenario.dtype == "fp32" else 2
    layer = 18 * width * itemsize
    saved = layers * width * itemsize + layer if scenario.gradient_checkpointing else layers * layer
    # The logits, and three fp32 tensors of their size in the loss and its gradient.
    loss = vocabulary * (itemsize + 12)
    nbytes = tokens * (saved + max(layer // 2, loss)) + vocabulary * width * itemsize
    waiting = nbytes - tokens * vocabulary * 8  # Two of those last only as long as the loss.
    forward = Work(tokens * (2 * parameters + 2 * layers * scenario.seq_len * width), 30 * layers)
    passes = 2 + scenario.gradient_checkpointing
    backward = Work(passes * forward.flops, passes * forward.operations)
    return Workload([(parameters * itemsize, nbytes)], waiting, forward, backward, why)


@dataclass(frozen=True, slots=True)
class Shortage:
    resource: str  # "gpu", "ram" or "disk".
    needed: int
    available: int
    what: str


@dataclass(frozen=True, kw_only=True, slots=True)
class Forecast:
    """For the first machine. It has no plans if the engine would refuse the job."""

    scenario: Scenario
    workload: Workload
    host_budget: int
    gpu_budget: int | None
    shortages: Sequence[Shortage]
    plans: Sequence[Plan] = ()
    group: int = 1  # The micro-batches that pass a block together.
    activation_room: int = 0
    engine_ram: int = 0  # At its highest, which may be before the activations are measured.
    other_ram: int = 0
    peak_swap: int = 0
    peak_gpu: int = 0  # On the fullest one.

    @property
    def fits(self) -> bool:
        return not self.shortages

    @property
    def peak_ram(self) -> int:
        return self.engine_ram + self.other_ram


def total_nbytes(plans: Sequence[Plan], tier: Tier) -> int:
    return sum(plan.total_nbytes(tier) for plan in plans)
