"""Twenty fp32 steps beside stock Trainer, with clipping, accumulation and dropout."""

import copy
from pydoc_data.topics import topics

import pytest
import torch
import transformers

import fastoffload
from support import (
    arguments,
    assert_same_bits,
    budget,
    logged,
    tiny_gpt2,
    tiny_t5,
    token_dataset,
    weights_of,
)

MAX_GRAD_NORM = 0.5
slow = [pytest.mark.slow, pytest.mark.timeout(1800)]


def pretrained(auto_class, name):
    model = auto_class.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = " ".join(topics["specialnames"].split())[:6000]
    rows = torch.tensor(tokenizer(text, verbose=False)["input_ids"][: 41 * 24]).view(41, 24)
    targets = rows[1:] if model.config.is_encoder_decoder else rows
    return model, [{"input_ids": x, "labels": y} for x, y in zip(rows[:40], targets, strict=False)]


JOBS = {
    "tiny-gpt2": lambda: (tiny_gpt2(), token_dataset()),
    "tiny-t5": lambda: (tiny_t5(), token_dataset()),
    "pretrained-gpt2": lambda: pretrained(
        transformers.AutoModelForCausalLM, "openai-community/gpt2"
    ),
    "pretrained-t5-small": lambda: pretrained(
        transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small"
    ),
}


def distance(a, b):
    return sum((a[name].double() - b[name].double()).square().sum() for name in a).sqrt().item()


SWAPPED = [
    (where, {"io_backend": io}) for where in ("part-swap", "all-swap") for io in ("auto", "threads")
]
ON_DEVICE = [("device", {"threads": 3, "isa": "portable"}), ("device-state", {})]


@pytest.mark.parametrize(
    ("job", "others"),
    [
        pytest.param("tiny-gpt2", SWAPPED[:1] + ON_DEVICE[-1:], id="tiny-gpt2"),
        pytest.param("tiny-gpt2", SWAPPED + ON_DEVICE, id="tiny-gpt2-all", marks=slow),
        pytest.param("tiny-t5", SWAPPED[-1:], id="tiny-t5"),
        pytest.param("tiny-t5", SWAPPED + ON_DEVICE, id="tiny-t5-all", marks=slow),
        pytest.param("pretrained-t5-small", SWAPPED, id="pretrained-t5-small-all", marks=slow),
        pytest.param("pretrained-gpt2", SWAPPED, id="pretrained-gpt2-all", marks=slow),
    ],
)
def test_every_placement_follows_stock_and_gives_the_same_bits(job, others, device, tmp_path):
    start, data = JOBS[job]()

    def run(placement=None, **settings):
        model = copy.deepcopy(start)
        args = arguments(
            tmp_path,
            device,
            max_steps=20,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            learning_rate=1e-4,
            max_grad_norm=MAX_GRAD_NORM,
            warmup_steps=3,
        )
        if placement:
            config = budget(placement, model, device, tmp_path, **settings)
            trainer = fastoffload.Trainer(model, args, train_dataset=data, offload=config)
        else:
            trainer = transformers.Trainer(model, args, train_dataset=data)
        trainer.train()
        if placement:
            assert (trainer.optimizer.stats()["swap_write_bytes"] > 0) == ("swap" in placement)
        return logged(trainer, "loss"), logged(trainer, "grad_norm"), weights_of(model)

    stock_losses, stock_norms, stock_weights = run()
    assert len(stock_losses) == 20
    assert min(stock_norms) > MAX_GRAD_NORM

    losses, norms, weights = in_ram = run("ram")
    drift = distance(weights, stock_weights) / distance(stock_weights, weights_of(start))
    gap = max(abs(a - b) for a, b in zip(losses, stock_losses, strict=True))
    print(f"{job} on {device}: largest loss gap {gap:.1e}, weight gap / distance moved {drift:.1e}")
    assert gap <= 1e-4
    assert drift <= 1e-3
    assert norms == pytest.approx(stock_norms, rel=2e-3)  # Stock sums its squares in fp32.

    for placement, settings in others:
        assert_same_bits(run(placement, **settings), in_ram)
