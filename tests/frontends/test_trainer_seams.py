"""What transformers and accelerate do behind the methods that are overridden, and must still do."""

import shutil
from pathlib import Path

import pytest
import torch

from support import CPU, tiny_gpt2
from support.trainers import trainer_for


def test_a_run_that_was_moved_keeps_its_best_checkpoint(tmp_path):
    def train(folder, steps, resume):
        folder.mkdir(exist_ok=True)
        each_step = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1}
        best = {"metric_for_best_model": "age", "greater_is_better": False, "save_total_limit": 2}
        model = tiny_gpt2(n_layer=1)
        trainer = trainer_for(model, CPU, folder, "ram", max_steps=steps, **each_step, **best)
        trainer.compute_metrics = lambda _: {"age": trainer.state.global_step}
        trainer.train(resume)
        return trainer.state

    train(tmp_path / "old", 1, resume=False)
    new = Path(shutil.move(tmp_path / "old", tmp_path / "new"))
    assert train(new, 3, resume=True).best_model_checkpoint == str(new / "out" / "checkpoint-1")
    assert sorted(path.name for path in new.glob("out/*")) == ["checkpoint-1", "checkpoint-3"]


def test_the_accelerator_prepares_a_scheduler_that_waits_out_a_skipped_step(tmp_path):
    trainer = trainer_for(tiny_gpt2(n_layer=1), CPU, tmp_path, "ram", max_steps=1)
    trainer.train()
    optimizer = trainer.optimizer
    halving = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    scheduler = trainer.accelerator.prepare(halving)
    for optimizer.step_was_skipped in (False, True):
        scheduler.step()
        assert optimizer.param_groups[0]["lr"] == pytest.approx(5e-4)
