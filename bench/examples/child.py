"""One rank of one example: the script as it is, with drawn weights and a callback that reports."""

import ctypes
import faulthandler
import importlib
import json
import os
import runpy
import signal
import sys
import time
import traceback
import zlib
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

from ..training import ranks
from ..training.sizes import GIB
from . import inputs

_PR_SET_PDEATHSIG = 1
_CHUNK_COUNT = 1 << 24
_WARM_UP_STEPS = 1
_EVENTS_FD = int(sys.argv[-1])
_peaks: dict[str, int] = {}


def _emit(event: str, **facts: object) -> None:
    os.write(_EVENTS_FD, json.dumps([event, facts]).encode() + b"\n")


class _Reporter(transformers.TrainerCallback):
    """A step runs from the end of one backward pass to the end of the next, so it holds a whole
    update however that overlaps the forward pass."""

    def __init__(self) -> None:
        self._ends: list[float] = []
        self._skipped: list[bool] = []

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        _emit("ready", parameters=sum(p.numel() for p in kwargs["model"].parameters()))
        _emit("phase", phase="step", **_gpu_peaks())

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self._ends.append(time.perf_counter())  # Clipping has waited for the gradients.

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self._skipped.append(kwargs["optimizer"].step_was_skipped)
        _emit("note", stats=kwargs["optimizer"].stats(), **_gpu_peaks())

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        if "eval_loss" in logs:
            _emit("note", evaluation=logs, **_gpu_peaks())
            _emit("phase", phase="save")
        elif "loss" in logs and len(self._ends) == 1:
            _emit("first_pass", first_loss=logs["loss"])
        elif "loss" in logs:
            is_warm = self._skipped[:-1].count(False) > _WARM_UP_STEPS
            kind = "skipped" if self._skipped[-2] else "measured" if is_warm else "warm-up"
            _emit("step", seconds=self._ends[-1] - self._ends[-2], loss=logs["loss"], kind=kind)
        if "loss" in logs and state.global_step == state.max_steps:
            _emit("phase", phase="evaluate")


@torch.no_grad()
def _draw(model: torch.nn.Module) -> None:
    """On the GPU, a chunk at a time. A deviation of half the usual keeps a deep T5 in range."""
    generator = torch.Generator(ranks.DEVICE)
    dtype = next(model.parameters()).dtype
    drawn = torch.empty(_CHUNK_COUNT, dtype=dtype, device=ranks.DEVICE)
    staging = torch.empty_like(drawn, device="cpu", pin_memory=drawn.is_cuda)
    for name, param in model.named_parameters():
        if param.dim() == 1:
            param.fill_(0.0 if name.endswith("bias") else 1.0)
            continue
        generator.manual_seed(zlib.crc32(name.encode()))
        for chunk in param.view(-1).split(_CHUNK_COUNT):
            values = drawn[: len(chunk)].normal_(0.0, 0.01, generator=generator)
            chunk.copy_(staging[: len(chunk)].copy_(values))


def _draw_instead_of_loading(directory: str, shape: str) -> None:
    base: Any = transformers.PreTrainedModel
    load = base.from_pretrained.__func__

    def from_pretrained(cls: Any, path: object, *args: Any, **kwargs: Any) -> Any:
        if str(path) != directory:
            return load(cls, path, *args, **kwargs)
        _emit("phase", phase="load")
        config = transformers.AutoConfig.from_pretrained(directory)
        with no_init_weights():
            model = cls._from_config(config, dtype=config.dtype)
        model.tie_weights()  # Skipped together with the initialization.
        if inputs.SHAPES[shape][2].get("tie_word_embeddings") is False:  # T5Config overrules it.
            model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.lm_head.weight))
        model.generation_config = transformers.GenerationConfig.from_pretrained(directory)
        if ranks.RANK == 0:  # The others' weights are never read, and take no RAM.
            _draw(model)
        _emit("phase", phase="prepare")
        return model.eval()

    base.from_pretrained = classmethod(from_pretrained)


def _write_inputs(request: dict[str, Any], own: Path) -> list[str]:
    """Every step has the same rows. Returns the flags that name the files."""
    inputs.write_model(own, request["shape"])
    rows = inputs.rows(request["job"], own, request["batch"] * request["ranks"], request["length"])
    train = inputs.write_lines(own / "train.jsonl", rows)
    held_out = inputs.write_lines(own / "eval.jsonl", rows[: 8 * request["ranks"]])
    return ["--model", str(own), "--train_file", train, "--eval_file", held_out]


def _run(request: dict[str, Any]) -> None:
    sys.modules["deepspeed"] = None  # type: ignore[assignment]  # Or accelerate imports it.
    _emit("note", torch=torch.__version__, transformers=transformers.__version__)
    if on_gpu := torch.cuda.is_available():
        torch.cuda.set_device(ranks.DEVICE)
        ranks.hold_gpu_to(request["gpu_gib"] * GIB)
        _emit("note", gpu=torch.cuda.get_device_name(), cards=torch.cuda.device_count())
    if request["ranks"] > 1:
        ranks.join(request["ranks"])
    own = Path(request["scratch"], f"inputs-{ranks.RANK}")
    own.mkdir()
    flags = [*_write_inputs(request, own), "--output_dir", f"{request['scratch']}/out"]
    _draw_instead_of_loading(str(own), request["shape"])
    importlib.import_module("transformers.trainer").DEFAULT_CALLBACKS.append(_Reporter)

    script = str(Path(__file__).parents[2] / "examples" / f"{request['job']}.py")
    sys.argv = [script, *flags, "--use_cpu", str(not on_gpu), *request["flags"]]
    runpy.run_path(script, run_name="__main__")
    _emit("done", **_gpu_peaks())
    ranks.leave()


def _gpu_peaks() -> dict[str, int]:
    """The engine resets torch's peak to measure activations, so this keeps the largest seen."""
    if torch.cuda.is_available():
        reserved = torch.cuda.max_memory_reserved()
        _peaks["gpu_reserved_bytes"] = max(reserved, _peaks.get("gpu_reserved_bytes", 0))
    return _peaks


def main() -> None:
    # This process leads its own session, so nothing else would end it if the parent were killed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    status = 0
    try:
        _run(json.loads(sys.argv[1]))
    except Exception:
        traceback.print_exc()
        status = 1
    os._exit(status)  # The kernel frees 100 GiB sooner than destructors do.


if __name__ == "__main__":
    main()
