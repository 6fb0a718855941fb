"""The named jobs, as defaults for the flags."""

from typing import Any

from .sizes import GIB

PRESETS: dict[str, dict[str, Any]] = {
    "reference": {
        "systems": ["compute", "zero2", "fastoffload", "zero3", "fsdp2"],
        "model": "opt-2.7b",
        "dtype": "bf16",
        "batch": 4,
        "loop": "manual",
        "warmup": 2,
        "steps": 5,
        "learning_rate": 1e-5,
    },
    "13b": {
        "systems": ["compute", "fastoffload"],
        "model": "opt-13b",
        "dtype": "fp16",
        "batch": 1,
        "loop": "trainer",
        "warmup": 0,
        "steps": 3,
        # Adam's first steps move every weight by the whole rate, which overshoots at this width
        # if the rate is a usual one and there is no warm-up.
        "learning_rate": 1.5e-6,
        "gpu_memory": 32 * GIB,
        "ram_cap": 116 * GIB,
    },
}
_TWO_RANKS = PRESETS["13b"] | {
    "ranks": 2,
    "gpu_memory": 30 * GIB,  # A 32 GiB card also holds the CUDA context and NCCL's buffers.
    "warmup": 1,  # The first update reads moments that have never been written, at no cost.
    "steps": 1,
    "idle_timeout": 30,
}
PRESETS |= {
    "a": _TWO_RANKS | {"ram_cap": 80 * GIB, "checkpointing": False, "evaluate": True},
    "b": _TWO_RANKS | {"ram_cap": 56 * GIB, "moments": "8bit", "load": True, "save": True},
    "c": _TWO_RANKS | {"ram_cap": 16 * GIB, "moments": "8bit", "load": True},
}

_SPEED = PRESETS["reference"] | {
    "systems": ["compute", "zero2", "fastoffload", "fastoffload-8bit"],
    "loop": "trainer",
    "activation_memory": "auto",
    "timeout": 180,
}
_EIGHT_BIT = _SPEED | {"systems": ["compute", "fastoffload-8bit"], "steps": 3}
# A fallback is what the peer has used on an H200, for a run in which it fails.
SPEED_PRESETS: dict[str, dict[str, Any]] = {
    "reference-trainer": _SPEED
    | {"cold": ["zero2", "fastoffload"], "fallback_gpu_memory": int(8.2 * GIB)},
    "accumulate": _SPEED
    | {"batch": 1, "accumulate": 8, "steps": 3, "then_accumulate": 1, "then_steps": 2}
    | {"fallback_gpu_memory": int(7.3 * GIB)},
    "disk": _SPEED
    | {"systems": ["compute", "zero3-disk", "fastoffload", "fastoffload-8bit"]}
    | {"model": "opt-1.3b", "state_on_disk": True, "warmup": 1, "steps": 2},
    "large": _EIGHT_BIT
    | {"model": "opt-13b", "gpu_memory": 32 * GIB, "then_accumulate": 32}
    | {"learning_rate": PRESETS["13b"]["learning_rate"]},
    "scaling": _EIGHT_BIT | {"model": "opt-1.3b"},
    "fits": _SPEED
    | {"systems": ["compute", "fastoffload", "fastoffload-8bit", "stock"], "model": "opt-1.3b"},
}
PRESETS |= SPEED_PRESETS
NEED_SWAP = ("13b", "a", "c", "disk")

HELP = (
    "reference: OPT-2.7B, bf16, 4 x 1024 tokens, every system. 13b: OPT-13B, fp16, "
    "1 x 1024 tokens, under Trainer, in 32 GiB of GPU memory, 116 GiB of RAM and swap. "
    "a, b, c: the same on two ranks of 30 GiB. a: 80 GiB of RAM and swap, evaluation after "
    "every step, no gradient checkpointing. b: 8-bit moments, 56 GiB, no swap, from_pretrained "
    "to save_model. c: 8-bit moments, 16 GiB and swap. "
    "The rest are all under Trainer, in bf16. reference-trainer: the reference job beside ZeRO-2. "
    "accumulate: the same with 8 micro-batches of 1 x 1024, then with one. disk: OPT-1.3B with "
    "its optimizer state on disk, beside ZeRO-3. large: OPT-13B, 8-bit moments, 32 GiB, 4 x 1024, "
    "then 32 such micro-batches. scaling: OPT-1.3B, for --tiers-of that. fits: OPT-1.3B on the "
    "GPU, beside stock Trainer. Flags override any"
)
