"""What a forecast assumes about hardware that it was not told about. All its constants are here."""

from dataclasses import dataclass

from fastoffload._sizes import GIB, MIB

# RAM beside the engine's.
PROCESS_NBYTES = 1400 * MIB  # Python, torch, transformers and the CUDA libraries.
CPU_PROCESS_NBYTES = 512 * MIB  # The same without CUDA.
NCCL_NBYTES = 350 * MIB  # More for each of several ranks on GPUs.
PAGE_RECORD_SHARE = 512  # Of the engine's RAM: page tables, and the driver's list of pinned pages.

# GPU memory that torch's allocator never sees.
CONTEXT_NBYTES = GIB  # The CUDA context, cuBLAS and cuDNN.
NCCL_DEVICE_NBYTES = 512 * MIB

SUSTAINED_SHARE = 0.5  # Of a data sheet's FLOP/s, over a whole pass.
OPERATION_SECONDS = 70e-6  # To launch an operation, with its share of autograd and the engine.
# The bytes that the GPU's memory could move at its peak rate while one parameter is updated.
# From `fastoffload bench gpu` on an H100.
GPU_UPDATE_NBYTES = {
    "fp32": {"fp16": 31, "bf16": 31, "fp32": 33},
    "8bit": {"fp16": 19, "bf16": 19, "fp32": 19},
    "4bit": {"fp16": 19, "bf16": 19, "fp32": 19},  # As fast as 8 bits, on an H200.
}
# The RAM's traffic for one parameter, updated by the fused kernel, which RAM bounds.
CPU_UPDATE_NBYTES = 26
LEAST_CPU_UPDATE_NBYTES = 14  # A smaller format is bound by its arithmetic, and counts as this.
WORKER_ADAM_RATE = 1 / 3  # Gparam/s, for each worker of a running job.
MOST_ADAM_RATE = 4.0  # For all of them: a server whose RAM moves about 100 GB/s.
USUAL_WORKERS = 14  # Of a machine that is only described.
DUPLEX_GAIN = 1.5  # What PCIe moves in both directions at once, over what it moves in one.

DISK_RATE = 2.0  # GB/s, for each swap directory: one NVMe drive, past its write cache.
NETWORK_RATE = 3.0  # GB/s, for each machine: 25 Gbit Ethernet.
REDUCTION_SHARE = 0.5  # Of the link's rate, for ranks that have no NVLink.
PEER_COPY_SHARE = 0.8  # The same for a plain copy between their GPUs.
NVLINK_RATE = 40.0  # GB/s that a GPU sends: two links of a V100, as a usual pair of them has.
# GB/s one way over 16 lanes, as copies from pinned memory reach it, by PCIe generation.
PCIE_RATES = {2: 6.0, 3: 12.0, 4: 24.0, 5: 45.0, 6: 90.0}


@dataclass(frozen=True, slots=True)
class Card:
    nbytes: int  # As CUDA reports it.
    tflops: float  # The data sheet's, dense, in 16 bits with fp32 accumulation.
    fp32_tflops: float
    memory_rate: float  # GB/s.
    link_rate: float  # GB/s one way, as copies from pinned memory reach it.
    has_bf16: bool = True
    has_peer_access: bool = True  # Over PCIe. GeForce cards have it only over NVLink.


NO_GPU = "none"
USUAL_CARD = "a100"  # Whose rates stand in for those of a card that is not listed.
CARDS = {
    "t4": Card(14900 * MIB, 65, 8.1, 320, 12, has_bf16=False),
    "v100": Card(32500 * MIB, 125, 15.7, 900, 12, has_bf16=False),
    "v100-16gb": Card(16150 * MIB, 125, 15.7, 900, 12, has_bf16=False),
    "rtx3090": Card(24150 * MIB, 71, 35.6, 936, 24, has_peer_access=False),
    "rtx4090": Card(24100 * MIB, 165, 82.6, 1008, 24, has_peer_access=False),
    "rtx4080": Card(15900 * MIB, 97.5, 48.7, 717, 24, has_peer_access=False),
    "rtx5080": Card(15800 * MIB, 112.6, 56.3, 960, 45, has_peer_access=False),
    "rtx5090": Card(32000 * MIB, 209.5, 104.8, 1792, 45, has_peer_access=False),
    "rtxa6000": Card(48500 * MIB, 155, 38.7, 768, 24),
    "rtx6000ada": Card(48500 * MIB, 364, 91.1, 960, 24),
    "rtxpro6000": Card(97000 * MIB, 500, 125, 1792, 45),
    "a10": Card(22500 * MIB, 125, 31.2, 600, 24),
    "a40": Card(45400 * MIB, 149.7, 37.4, 696, 24),
    "l4": Card(22500 * MIB, 121, 30.3, 300, 24),
    "l40s": Card(45400 * MIB, 362, 91.6, 864, 24),
    "a100": Card(81100 * MIB, 312, 19.5, 2039, 24),
    "a100-40gb": Card(40400 * MIB, 312, 19.5, 1555, 24),
    "h100": Card(81000 * MIB, 989, 67, 3350, 45),
    "h200": Card(143100 * MIB, 989, 67, 4800, 45),
    "b200": Card(182000 * MIB, 2250, 75, 8000, 45),
    NO_GPU: Card(0, 1, 1, 80, 20),  # The CPU computes, and the link is a copy within RAM.
}


def card_like(device_name: str) -> str | None:
    """The listed card for a name such as "Tesla V100-SXM2-32GB"."""
    words = device_name.lower().replace("-", " ").split()
    runs = {"".join(words[start : start + n]) for start in range(len(words)) for n in (1, 2, 3)}
    return next((name for name in CARDS if name in runs), None)


def cpu_adam_rate(workers: int) -> float:
    return min(workers * WORKER_ADAM_RATE, MOST_ADAM_RATE)


def pcie_rate(link: str) -> float:
    """In GB/s, for a generation and lanes such as "4x8"."""
    generation, lanes = map(int, link.split("x"))
    return PCIE_RATES[generation] * lanes / 16
