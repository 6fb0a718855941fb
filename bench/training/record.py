"""What a rank has measured so far. It is in a file, so that a failure loses nothing."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass(kw_only=True, slots=True)
class Record:
    phase: str = "start"
    gpus: list[str] = field(default_factory=list)
    gpu_nbytes: int = 0
    versions: list[str] = field(default_factory=list)
    parameters: int = 0
    losses: list[float] = field(default_factory=list)  # Of every pass.
    # Of each measured step: its seconds, and fastoffload's bytes moved and seconds waited.
    steps: list[dict[str, float]] = field(default_factory=list)
    stats: dict[str, int] = field(default_factory=dict)  # fastoffload's, after the last step.
    peak_allocated_nbytes: int = 0
    peak_reserved_nbytes: int = 0
    # Of forward and backward alone, for the lower bound.
    backward_seconds: float = 0.0
    activation_nbytes: int = 0

    def write(self, path: Path) -> None:
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(self)))
        partial.replace(path)

    @classmethod
    def read(cls, path: Path) -> "Record":
        return cls(**json.loads(path.read_text())) if path.exists() else cls()
