"""What is trained, and within which budget: the plain data that a child process is given."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from .shapes import SHAPES, Shape

# Every system gets these, which are Trainer's defaults.
BETAS = (0.9, 0.999)
EPSILON = 1e-8
WEIGHT_DECAY = 0.0


@dataclass(frozen=True, kw_only=True, slots=True)
class Job:
    """AdamW with clipping, on one repeated batch of random tokens.

    Attributes:
        loop: What drives fastoffload and DeepSpeed: ``"manual"`` or ``"trainer"``.
        warmup: Applied steps that the median leaves out.
        steps: Applied steps measured after those.
        loss_scale: The first fp16 loss scale.
        batch: Sequences in a micro-batch, on each rank.
        accumulate: Micro-batches in a step.
        then_accumulate: If not 0, fastoffload goes on for `then_steps` steps of this many.
        state_on_disk: Whether fastoffload must keep all low halves and moments in swap.
        evaluate: Whether an evaluation, of one batch on each rank, follows every step.
        checkpoint: Where the seeded weights are loaded from. Without one, rank 0 draws them.
        save: Whether the job ends with ``save_model``.
    """

    model: str
    dtype: str
    batch: int
    sequence: int
    loop: str
    warmup: int
    steps: int
    learning_rate: float
    clip: float
    loss_scale: float
    seed: int
    ranks: int = 1
    accumulate: int = 1
    then_accumulate: int = 0
    then_steps: int = 1
    state_on_disk: bool = False
    moments: str = "fp32"
    checkpointing: bool = True
    evaluate: bool = False
    checkpoint: str | None = None
    save: bool = False

    @property
    def shape(self) -> Shape:
        return SHAPES[self.model]

    @property
    def tokens(self) -> int:
        return self.ranks * self.accumulate * self.batch * self.sequence


@dataclass(frozen=True, kw_only=True, slots=True)
class Budget:
    """Fields of ``fastoffload.Config``. ``None`` leaves one to its variable or its default."""

    swap_dir: str | None = None
    host_memory: int | None = None
    gpu_memory: int | None = None
    activation_memory: int | Literal["auto"] | None = None
    timeline: str | None = None
    others: dict[str, str] = field(default_factory=dict)

    @property
    def settings(self) -> dict[str, Any]:
        named = {name: value for name, value in asdict(self).items() if name != "others"}
        return {name: value for name, value in named.items() if value is not None} | self.others
