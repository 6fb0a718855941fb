"""What is trained, and within which budget: the plain data that a child process is given."""

from dataclasses import dataclass

from .shapes import SHAPES, Shape

# Every system gets these, which are Trainer's defaults.
BETAS = (0.9, 0.999)
EPSILON = 1e-8
WEIGHT_DECAY = 0.0


@dataclass(frozen=True, kw_only=True, slots=True)
class Job:
    """AdamW with gradient checkpointing and clipping, on one repeated batch of random tokens.

    Attributes:
        loop: What drives fastoffload: ``"manual"`` or ``"trainer"``. Peers are driven manually.
        warmup: Applied steps that the median leaves out.
        steps: Applied steps measured after those.
        loss_scale: The first fp16 loss scale.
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

    @property
    def shape(self) -> Shape:
        return SHAPES[self.model]

    @property
    def tokens(self) -> int:
        return self.batch * self.sequence


@dataclass(frozen=True, kw_only=True, slots=True)
class Budget:
    """Fields of ``fastoffload.Config``. ``None`` leaves one to its variable or its default."""

    swap_dir: str | None = None
    host_memory: int | None = None
    gpu_memory: int | None = None
    activation_memory: int | None = None
