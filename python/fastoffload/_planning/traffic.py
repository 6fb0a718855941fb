"""What a plan moves in each part of a step, and for how long that keeps each resource busy."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from fastoffload._planning import hardware
from fastoffload._planning.arrays import Array
from fastoffload._planning.layout import Plan, TensorSpec, Tier

_GIGA = 1e9
_UNEVEN_SHARE = 0.5  # Of what is sent in half buckets, most of which go one way at a time.


class Speeds(NamedTuple):
    """In GB/s, for all ranks of a machine together."""

    link: float = hardware.CARDS[hardware.USUAL_CARD].link_rate  # One way, between RAM and GPUs.
    peers: float = hardware.NVLINK_RATE  # Of copies from another rank's GPU.
    reduction: float = hardware.NVLINK_RATE
    disk: float = hardware.DISK_RATE
    cpu: float = hardware.MOST_ADAM_RATE * hardware.CPU_UPDATE_NBYTES
    link_load: float = 0  # Of a byte between ranks, the part that `link` carries. None with NVLink.


class Links(NamedTuple):
    """How a machine's GPUs are connected."""

    gpus: int = 1
    gpus_per_switch: int = 1  # They divide one link to RAM.
    has_nvlink: bool = False

    def speeds(self, card: hardware.Card, slot_rate: float) -> Speeds:
        """With the usual CPU and disk."""
        slots = self.gpus * slot_rate
        link, reduction = slots / self.gpus_per_switch, slots * hardware.REDUCTION_SHARE
        if self.gpus == 1:
            return Speeds(link, card.memory_rate / 2, reduction)
        if self.has_nvlink:
            return Speeds(link, self.gpus * hardware.NVLINK_RATE, self.gpus * hardware.NVLINK_RATE)
        peers = slots * hardware.PEER_COPY_SHARE
        return Speeds(link, peers, reduction, link_load=1 / self.gpus_per_switch)


class Traffic(NamedTuple):
    """In bytes, for one rank or for several."""

    to_gpu: float = 0
    from_gpu: float = 0
    read: float = 0
    written: float = 0
    sent: float = 0  # To other ranks.
    from_peers: float = 0
    on_cpu: float = 0  # That the CPU's update reads and writes.
    unused: float = 0  # That it could have sent while it was only receiving.

    def times(self, factor: float) -> "Traffic":
        return Traffic(*[factor * nbytes for nbytes in self])

    def busy(self, speeds: Speeds) -> dict[str, float]:
        """Seconds, by resource."""
        between = (self.sent + self.from_peers) * speeds.link_load
        less, more = sorted((self.to_gpu + between, self.from_gpu + between))
        link = (more + less * (2 / hardware.DUPLEX_GAIN - 1)) / speeds.link
        cpu = self.on_cpu / speeds.cpu
        # They slow each other, since RAM serves about as much as the faster of them can use.
        slower, faster = sorted((speeds.cpu, speeds.link * hardware.DUPLEX_GAIN))
        link, cpu = link + cpu * slower / faster, cpu + link * slower / faster
        sending = (self.sent + self.unused) / speeds.reduction
        return {
            "link": link / _GIGA if more else 0,
            "disk": (self.read + self.written) / speeds.disk / _GIGA,
            "reduction": (sending + self.from_peers / speeds.peers) / _GIGA,
            "cpu_adam": cpu / _GIGA if self.on_cpu else 0,
        }

    def seconds(self, speeds: Speeds) -> float:
        return max(self.busy(speeds).values())


def total(*parts: Traffic | Iterable[Traffic]) -> Traffic:
    rows = [row for part in parts for row in ([part] if isinstance(part, Traffic) else part)]
    return Traffic(*map(sum, zip(*rows, strict=True)))


def of_weights(plan: Plan, *, after_update: bool = False) -> Traffic:
    """In one pass. Blocks that are kept on the GPU are fetched once after each update."""
    nbytes = dict.fromkeys(Tier, 0)
    for tensor, tiers in zip(plan.tensors, plan.tiers, strict=True):
        tier = tiers[Array.WEIGHT]
        is_here = tier is Tier.DEVICE and tensor.owner == plan.seat.rank
        if not is_here and (tensor.block not in plan.kept or (after_update and tensor.rule)):
            nbytes[tier] += tensor.nbytes(Array.WEIGHT)
    return Traffic(
        to_gpu=nbytes[Tier.HOST] + nbytes[Tier.SWAP],
        read=nbytes[Tier.SWAP] / plan.seat.local_size,
        from_peers=nbytes[Tier.DEVICE],
    )


def of_activations(plan: Plan, *, in_backward: bool) -> Traffic:
    """In one pass."""
    nbytes, swapped = sum(plan.offload), plan.offload.swap
    if in_backward:
        return Traffic(to_gpu=nbytes, read=swapped)
    return Traffic(from_gpu=nbytes, written=swapped)


def of_gradients(plan: Plan, *, adding: bool) -> Traffic:
    """In one backward pass."""
    nbytes: dict[Tier | None, int] = dict.fromkeys((*Tier, None), 0)
    for tensor, tiers in zip(plan.tensors, plan.tiers, strict=True):
        nbytes[tiers.get(Array.GRAD)] += tensor.nbytes(Array.GRAD)
    size, swapped, sent = plan.seat.size, nbytes[Tier.SWAP], float(nbytes[None])
    if size > 2:  # Every rank adds up a share, and sends the sum on to the owner.
        sent = (sum(nbytes.values()) * (size - 1) + sent) / size
    unused = sent * _UNEVEN_SHARE * (plan.has_half_buckets and size == 2)
    left = nbytes[Tier.HOST] + swapped
    return Traffic(from_gpu=left, read=swapped * adding, written=swapped, sent=sent, unused=unused)


def is_all_on_gpu(tiers: Mapping[Array, Tier]) -> bool:
    return all(tier is Tier.DEVICE for array, tier in tiers.items() if array is not Array.CARRY)


def of_tensor_update(tensor: TensorSpec, tiers: Mapping[Array, Tier], *, on_gpu: bool) -> Traffic:
    return _of_update(tensor.count, tensor.sizes, tuple(tiers.items()), on_gpu)


@lru_cache(maxsize=4096)
def _of_update(
    count: int, sizes: tuple[int, ...], tiers: tuple[tuple[Array, Tier], ...], on_gpu: bool
) -> Traffic:
    read, written = dict.fromkeys(Tier, 0), dict.fromkeys(Tier, 0)
    for array, tier in tiers:
        if array not in (Array.GRAD, Array.CARRY):
            read[tier] = written[tier] = written[tier] + sizes[array]
    # A gradient that is not stored is read where backward made it.
    read[dict(tiers).get(Array.GRAD, Tier.DEVICE)] += sizes[Array.WEIGHT]
    disk = read[Tier.SWAP], written[Tier.SWAP]
    if on_gpu:
        return Traffic(read[Tier.HOST] + disk[0], written[Tier.HOST] + disk[1], *disk)
    touched = sum(read.values()) + sum(written.values())
    on_cpu = max(touched, count * hardware.LEAST_CPU_UPDATE_NBYTES)
    return Traffic(written[Tier.DEVICE], read[Tier.DEVICE], *disk, on_cpu=on_cpu)


def of_update(plan: Plan) -> Traffic:
    seat, parts = plan.seat, []
    copies, first = seat.size // seat.local_size - 1, seat.rank - seat.local_rank
    for index, (tensor, tiers) in enumerate(zip(plan.tensors, plan.tiers, strict=True)):
        if not tensor.rule:
            continue
        if tensor.owner == seat.rank:
            parts.append(of_tensor_update(tensor, tiers, on_gpu=index in plan.updated_on_gpu))
        if not copies:
            continue
        weight = tensor.nbytes(Array.WEIGHT)
        swapped = weight * (tiers[Array.WEIGHT] is Tier.SWAP)
        if tensor.owner == seat.rank:  # The new weight goes to the other machines.
            parts.append(Traffic(to_gpu=weight, read=swapped, sent=copies * weight))
        elif not first <= tensor.owner < first + seat.local_size:
            parts.append(Traffic(from_gpu=weight, written=swapped).times(1 / seat.local_size))
    return total(parts)


def step_seconds(plan: Plan, speeds: Speeds, passes: int) -> float:
    """If compute took no time, and the machine's other ranks were like this one."""
    weights = of_weights(plan)
    phases = [
        (1, total(of_update(plan), of_weights(plan, after_update=True))),
        (passes - 1, weights),
        (passes, total(weights, of_gradients(plan, adding=passes > 1))),
    ]
    return sum(count * moved.times(plan.seat.local_size).seconds(speeds) for count, moved in phases)
