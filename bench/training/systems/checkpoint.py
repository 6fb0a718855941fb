"""Writes the job's seeded weights as a safetensors checkpoint. The ranks share the shards out."""

import json
import os
from pathlib import Path

import torch
from safetensors.torch import save_file

from ..clock import StepClock
from ..job import Budget, Job
from ..model import Filler, build_empty_model
from ..ranks import RANK

_SHARD_COUNT = 16


def run(job: Job, budget: Budget, clock: StepClock) -> None:
    assert job.checkpoint is not None
    folder = Path(job.checkpoint)
    with torch.device("meta"):
        model = build_empty_model(job)
    shards: list[dict[str, torch.Tensor]] = [{} for _ in range(_SHARD_COUNT)]
    total, before = sum(p.nbytes for p in model.parameters()), 0
    for name, parameter in model.named_parameters():
        shards[before * _SHARD_COUNT // total][name] = parameter
        before += parameter.nbytes
    shards = [shard for shard in shards if shard]
    files = {f"model-{n:05}-of-{len(shards):05}.safetensors": s for n, s in enumerate(shards, 1)}

    clock.phase("save")
    filler = Filler(job)
    for file, shard in list(files.items())[RANK :: job.ranks]:
        tensors = {n: filler.fill(n, torch.empty_like(p, device="cpu")) for n, p in shard.items()}
        save_file(tensors, folder / file, {"format": "pt"})
        # Or the disk would still be busy with it while the job is measured.
        with (folder / file).open("rb") as written:
            os.fsync(written.fileno())
    if RANK == 0:
        places = {name: file for file, shard in files.items() for name in shard}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        model.config.save_pretrained(folder)
    clock.finish()
