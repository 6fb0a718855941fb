"""Compare every model type of the installed transformers with stock torch.

    PYTHONPATH=tests python -m support.sweep results.jsonl [pattern [mode ...]]

It appends a line for each type, and skips those that the file already has.
"""

import collections
import contextlib
import copy
import gc
import json
import os
import re
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from unittest import mock

import torch
import transformers

import fastoffload
from fastoffload._compute import partition
from fastoffload._engine.prepare import engines_of
from fastoffload._tiles import deferred, tiling
from fastoffload._tiles.formula import gradients as formula_gradients
from support import architectures, assert_same_bits, budget
from support.models import CPU

MODES = ("plain", "checkpointed", "bf16", "tiled")
_SECONDS_PER_TYPE = 300
_BYTES_PER_TYPE = 4 << 30


class NotInStock(Exception):
    """The tiny model does not run without fastoffload either."""


def _backward(model, inputs, mode):
    transformers.set_seed(2)
    device = next(iter(inputs.values())).device
    with torch.autocast(device.type, torch.bfloat16, enabled=mode == "bf16"):
        output = model(**inputs)
    loss = output.get("loss")
    if loss is None:
        loss = output["logits"].float().square().mean()
    loss.mean().backward()
    gradients = {
        name: param.grad.to_dense().float().cpu().clone()
        for name, param in model.named_parameters()
        if param.grad is not None
    }
    return loss.detach().float().mean().cpu(), gradients


def _in_stock(model, inputs, mode, device):
    """The loss and gradients to expect, and whether stock's weights had the engine's dtypes."""
    reference = copy.deepcopy(model).to(device)
    if mode != "bf16":
        return _backward(reference, inputs, mode), True
    if not partition.kept_in_fp32(model, torch.bfloat16):
        for param, dtype in partition.choose_dtypes(reference, torch.bfloat16).items():
            param.data = param.data.to(dtype)
        with contextlib.suppress(RuntimeError):
            return _backward(reference, inputs, mode), True
    return _backward(copy.deepcopy(model).to(device), inputs, mode), False  # As Trainer runs bf16.


def _is_finite(loss, gradients):
    return all(tensor.isfinite().all() for tensor in (loss, *gradients.values()))


def _compare_in_tiles(model, inputs, expected):
    """Says what was never whole."""
    wholes, tile_rows = [], []
    (engine,) = engines_of(model)
    engine.tiling.before_whole = wholes.append

    def noting(formula, operands, *rest):
        tile_rows.append(rest[-1])
        return formula_gradients(formula, operands, *rest)

    with (
        mock.patch.multiple(tiling, LOSS_TILE_ROWS=7, MODULE_TILE_ROWS=5),
        mock.patch.object(deferred, "gradients", noting),
    ):
        loss, gradients = _backward(model, inputs, "tiled")
    torch.testing.assert_close(loss, expected[0], rtol=1e-5, atol=0)
    assert gradients.keys() == expected[1].keys()
    sizes = {name: float(each.abs().max()) for name, each in expected[1].items() if each.numel()}
    for name, size in sizes.items():
        noise, wanted = 1e-4 * size + 1e-6 * max(sizes.values()), expected[1][name]
        torch.testing.assert_close({name: gradients[name]}, {name: wanted}, rtol=0, atol=noise)
    tiled = ["loss"] * (7 in tile_rows and not wholes) + ["modules"] * (5 in tile_rows)
    return " and ".join(tiled) or "whole"


def compare(case, mode, device, swap_dir, shallow=True):
    """Raises unless a model whose weights are streamed gets stock's loss and gradients."""
    try:
        model = architectures.build(case, shallow)
        inputs = {key: value.to(device) for key, value in architectures.batch(case, model).items()}
        if mode == "checkpointed" or (mode == "tiled" and model.supports_gradient_checkpointing):
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if mode == "bf16":  # The engine rounds ties otherwise than torch.
            for param in filter(torch.is_floating_point, model.parameters()):
                param.data = param.data.bfloat16().float()
        expected, is_alike = _in_stock(model, inputs, mode, device)
        if not _is_finite(*expected):
            raise ArithmeticError("the loss or a gradient is not finite")
    except Exception as error:
        if shallow and "does not support" not in str(error):  # Some need their default depth.
            return compare(case, mode, device, swap_dir, shallow=False)
        raise NotInStock(f"{type(error).__name__}: {error}") from error

    dtype = torch.bfloat16 if mode == "bf16" else None
    config = budget("ram", model, device, swap_dir, tile_above=0 if mode == "tiled" else "never")
    adamw = torch.optim.AdamW(model.parameters())
    model, _ = fastoffload.prepare(model, adamw, config, dtype=dtype, device=device)
    if mode == "tiled":
        return _compare_in_tiles(model, inputs, expected)
    actual = _backward(model, inputs, mode)
    if not is_alike:
        assert _is_finite(*actual)
        torch.testing.assert_close(actual[0], expected[0], rtol=0.02, atol=0)
        return "close"
    if device.type == "cpu":
        assert_same_bits(actual, expected)
    else:  # Some CUDA kernels add in any order.
        torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-2 if dtype else 1e-5)
    return "matches"


def _outcome(case, mode):
    try:
        with tempfile.TemporaryDirectory() as swap_dir:
            return compare(case, mode, CPU, swap_dir), ""
    except NotInStock as error:
        return "not in stock", str(error)[:300]
    except AssertionError as error:
        return "differs", str(error)[:600]
    except Exception:
        return "fails", traceback.format_exc()[-1500:]


def _in_child(case, modes):
    """Apart, so that a type that crashes or hangs ends only itself."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        signal.alarm(_SECONDS_PER_TYPE)
        resource.setrlimit(resource.RLIMIT_DATA, (_BYTES_PER_TYPE, _BYTES_PER_TYPE))
        with contextlib.suppress(BaseException):
            for mode in modes:
                os.write(writer, json.dumps(_outcome(case, mode)).encode() + b"\n")
        os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        outcomes = [json.loads(line) for line in pipe]
    status = os.waitpid(child, 0)[1]
    outcomes += [("fails", f"wait status {status}")] * (len(modes) - len(outcomes))
    return {"case": case, **dict(zip(modes, outcomes, strict=True))}


def main(path, pattern="", *modes):
    modes = modes or MODES
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    _outcome("causal/llama", "checkpointed")  # Imports what every child would.
    gc.freeze()
    path = Path(path)
    path.touch()
    rows = {row["case"]: row for row in map(json.loads, path.read_text().splitlines())}
    for case in architectures.CASES:
        if case not in rows and re.search(pattern, case):
            rows[case] = _in_child(case, modes)
            with path.open("a") as file:
                print(json.dumps(rows[case]), file=file)
    print(f"transformers {transformers.__version__}, torch {torch.__version__}: {len(rows)} types")
    for mode in modes:
        print(f"  {mode}: {dict(collections.Counter(row[mode][0] for row in rows.values()))}")
    wrong = [(c, m) for c, row in rows.items() for m in modes if row[m][0] in ("differs", "fails")]
    for case, mode in wrong:
        print(f"{case}, {mode}: {rows[case][mode][0]}")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
