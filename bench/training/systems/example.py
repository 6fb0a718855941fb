"""A script of examples/ as it is, with random weights and data. It ends with one evaluation."""

import runpy
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from transformers.initialization import no_init_weights

from .. import inputs
from ..clock import StepClock
from ..jobs import Job
from ..model import RANK, SCRATCH, draw
from ..shapes import SHAPES
from ..trainer import Timing, arguments_of

_EXAMPLES = Path(__file__).parents[3] / "examples"
_EVALUATED_ROWS = 8  # On each rank.


def run(job: Job, clock: StepClock) -> None:
    file, *flags = job.script.split()
    script, folder = _EXAMPLES / file, SCRATCH / f"inputs-{RANK}"
    folder.mkdir(exist_ok=True)
    inputs.write_model(folder, job.model)
    rows = inputs.rows(script.stem, folder, job.rows, job.sequence)
    passes = job.warmup + job.steps + 1
    arguments = arguments_of(job) | {
        "model": folder,
        "train_file": inputs.write_lines(folder / "train.jsonl", rows),
        "eval_file": inputs.write_lines(folder / "eval.jsonl", rows[: _EVALUATED_ROWS * job.ranks]),
        "gradient_checkpointing": job.checkpointing,
        "eval_strategy": "steps",
        **dict.fromkeys(("max_steps", "eval_steps", "save_steps"), passes),
    }
    sys.argv = [str(script), *(f"--{name}={value}" for name, value in arguments.items()), *flags]
    load = vars(transformers.PreTrainedModel)["from_pretrained"].__func__
    train = transformers.Trainer.train

    def from_pretrained(cls: Any, path: object, *args: Any, **kwargs: Any) -> Any:
        is_ours = str(path) == str(folder)
        return _drawn(cls, folder, job) if is_ours else load(cls, path, *args, **kwargs)

    def timed_train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        clock.phase("prepare")
        Timing(trainer, clock, interrupts=False)
        return train(trainer, *args, **kwargs)

    with (
        mock.patch("transformers.PreTrainedModel.from_pretrained", classmethod(from_pretrained)),
        mock.patch("transformers.Trainer.train", timed_train),
    ):
        runpy.run_path(str(script), run_name="__main__")
    clock.note_gpu_peaks()
    if not clock.record.steps:
        raise RuntimeError("Too many steps overflowed for one to be measured. Raise --steps.")


def _drawn(cls: Any, folder: Path, job: Job) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    with no_init_weights():
        model = cls._from_config(config, dtype=config.dtype)
    model.tie_weights()  # Skipped together with the initialization.
    if SHAPES[job.model].get("tie_word_embeddings") is False:  # T5Config overrules it.
        model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.lm_head.weight))
    model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    if RANK == 0:  # The others' weights are never read, and take no RAM.
        draw(model, config.dtype, deviation=0.01)  # Half the usual keeps a deep T5 in range.
    return model.eval()
