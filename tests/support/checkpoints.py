"""Small Trainer runs to stop and resume, and all the state that they end in."""

import torch
import transformers

import fastoffload
from support import arguments, budget, token_dataset
from support.models import CPU


def make_trainer(model, folder, placement="part-swap", device=CPU, *, cls=None, **overrides):
    """Four steps, saved after every second."""
    callbacks = overrides.pop("callbacks", None)
    formats = {key: overrides.pop(key) for key in ("moments", "master_weights") if key in overrides}
    args = arguments(
        folder / "out", device, **{"save_strategy": "steps", "save_steps": 2} | overrides
    )
    data = {"train_dataset": token_dataset(), "eval_dataset": token_dataset()[:2]}
    if cls is transformers.Trainer:
        return cls(model, args, **data)
    dtype = torch.float16 if args.fp16 or args.bf16 else torch.float32
    swap = folder / f"swap-{placement}"
    config = budget(placement, model, device, swap, dtype, initial_loss_scale=512, **formats)
    return (cls or fastoffload.Trainer)(model, args, **data, offload=config, callbacks=callbacks)


def whole_state(model, optimizer):
    """Through the public interface, as plain tensors by name."""
    found = {"loss_scale": torch.tensor(optimizer.loss_scale)}
    for name, param in model.named_parameters():
        found[name] = param.detach().cpu().clone()
        for key, value in optimizer.state.get(param, {}).items():
            found[f"{name}/{key}"] = value.detach().cpu().clone()
    return found


def state_of(trainer):
    return whole_state(trainer.model, trainer.optimizer)


class Look(transformers.TrainerCallback):
    """Keeps the state at the start, and at each save."""

    def __init__(self):
        self.at = {}

    def on_train_begin(self, args, state, control, model, optimizer, **_):
        self.at[state.global_step] = whole_state(model, optimizer)

    on_save = on_train_begin
