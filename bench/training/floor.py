"""The least time that a step can take, from the caps and the machine's ceilings alone.

Nothing here comes from fastoffload's planner or from the bytes that the engine moved.
"""

from dataclasses import dataclass

# Bytes per parameter, training in 16 bits.
WEIGHT = 2
GRADIENT = 2
# Weight, low half of the master weight, two moments and gradient. In 8 bits, 64 pairs of moments
# share 4 bytes of scales.
STATE = {"fp32": 14, "8bit": 8 + 4 / 64}


def optimizer_nbytes(parameters: int, moments: str) -> int:
    """The low halves and the moments."""
    return int((STATE[moments] - WEIGHT - GRADIENT) * parameters)


@dataclass(frozen=True, kw_only=True, slots=True)
class Rates:
    """Ceilings in GB/s. ``None`` stands for one that was not measured."""

    ram: float | None
    h2d: float | None
    d2h: float | None
    both: float | None
    swap: float | None
    reduction: float | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Floor:
    """`seconds` is the largest of `terms`, leaving out those whose ceiling was not measured."""

    seconds: float
    terms: dict[str, float | None]
    ram_room_bytes: int
    gpu_room_bytes: int
    h2d_bytes: int
    d2h_bytes: int
    swap_bytes: int
    reduced_bytes: int


def step_floor(
    *,
    parameters: int,
    ram_room: int,
    gpu_room: int,
    compute_seconds: float,
    backward_seconds: float,
    rates: Rates,
    moments: str = "fp32",
    ranks: int = 1,
    links: int = 1,
    passes: int = 2,
    least_swapped: int = 0,
) -> Floor:
    """`ram_room` and `gpu_room` are the bytes in which training state may live.

    `gpu_room` is each rank's. The ranks share `links` links to the host, and a step makes `passes`
    passes over the weights: forward, backward and any evaluation. Micro-batches add none, since
    they can go through each block together, and the two times are for all of them. The job itself
    may ask that `least_swapped` bytes live on the disk.
    """
    state = STATE[moments]
    ram_room, gpu_room = max(0, ram_room), max(0, gpu_room)
    on_host, h2d_bytes, d2h_bytes = _link_bytes(parameters, gpu_room, state, ranks, passes)
    # What fits nowhere else is read once and written once.
    swap_bytes = 2 * max(least_swapped, int(state * parameters) - ram_room - ranks * gpu_room)
    # Each rank but its owner sends every gradient once.
    reduced_bytes = (ranks - 1) * GRADIENT * parameters

    link = [
        _seconds(h2d_bytes / links, rates.h2d),
        _seconds(d2h_bytes / links, rates.d2h),
        _seconds((h2d_bytes + d2h_bytes) / links, rates.both),
    ]
    # All of the state is read, and all but the gradient is written.
    update = _seconds((2 * state - GRADIENT) * on_host, rates.ram)
    terms = {
        "compute": compute_seconds,
        "link": max((seconds for seconds in link if seconds is not None), default=None),
        "swap": _seconds(swap_bytes, rates.swap),
        # Clipping needs the whole gradient, so no update can start before backward has ended.
        "backward_and_update": None if update is None else backward_seconds + update,
    }
    if ranks > 1:
        terms["reduction"] = _seconds(reduced_bytes, rates.reduction)
    return Floor(
        seconds=max(seconds for seconds in terms.values() if seconds is not None),
        terms=terms,
        ram_room_bytes=ram_room,
        gpu_room_bytes=gpu_room,
        h2d_bytes=h2d_bytes,
        d2h_bytes=d2h_bytes,
        swap_bytes=swap_bytes,
        reduced_bytes=reduced_bytes,
    )


def _link_bytes(
    parameters: int, gpu_room: int, state: float, ranks: int, passes: int
) -> tuple[int, int, int]:
    """The parameters that the host updates, and the fewest bytes to and from all GPUs together.

    A parameter updated on the host sends its gradient down and its new weight up, and its weight
    up again for each pass unless the GPU kept it. Keeping a weight saves a byte per byte of room,
    so weights come first. Room left over keeps whole parameters, which then move nothing.
    """
    spare = gpu_room - WEIGHT * parameters
    on_host = max(0, parameters - int(ranks * max(0, spare) // (state - WEIGHT)))
    h2d_bytes = ranks * (WEIGHT * on_host + (passes - 1) * max(0, -spare))
    return on_host, h2d_bytes, GRADIENT * on_host


def _seconds(nbytes: float, gb_per_s: float | None) -> float | None:
    if nbytes == 0:
        return 0.0
    return nbytes / (gb_per_s * 1e9) if gb_per_s else None
