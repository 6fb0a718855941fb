"""The real fine-tuning frameworks, and DeepSpeed itself. `make frameworks` installs them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from support import weights_of

pytestmark = pytest.mark.slow
SOURCE = Path(__file__).parents[2] / "python"
ZERO3_OFFLOAD = {
    **dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu"], "auto"),
    **dict.fromkeys(["gradient_accumulation_steps", "gradient_clipping"], "auto"),
    "bf16": {"enabled": "auto"},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "offload_param": {"device": "cpu", "pin_memory": True},
        "stage3_gather_16bit_weights_on_model_save": True,
    },
}
SHARED = {"max_steps": 3, "learning_rate": 1e-3, "logging_steps": 1, "output_dir": "out"}
ON_CPU = {"use_cpu": True, "report_to": "none", "deepspeed": "zero3.json", **SHARED}
# The ranks, the command, and the settings that it reads from job.yaml.
JOBS = {
    "trl": (
        1,
        "trl sft --config job.yaml",
        {"model_name_or_path": "model", "dataset_name": "data", **ON_CPU},
    ),
    "llamafactory": (
        2,
        "llamafactory-cli train job.yaml",
        {"model_name_or_path": "model", "stage": "sft", "finetuning_type": "full", "do_train": True}
        | {"dataset_dir": ".", "dataset": "sums", "template": "default", **ON_CPU},
    ),
    "ms-swift": (
        1,
        "swift sft job.yaml",
        {"model": "model", "model_type": "llama", "template": "default", "tuner_type": "full"}
        | {
            "dataset": "sums.jsonl",
            "add_version": False,
            "fp16": False,
            "gradient_accumulation_steps": 2,
            **ON_CPU,
        },
    ),
    "axolotl": (
        1,
        "axolotl train job.yaml",
        {"base_model": "model", "datasets": [{"path": "data/train.jsonl", "type": "completion"}]}
        | {"micro_batch_size": 2, "sequence_len": 64, "optimizer": "adamw_torch", "bf16": False}
        | {"deepspeed": "zero3.json", **SHARED},
    ),
}


def python_of(name):
    path = Path(os.environ.get("FRAMEWORKS", "build/frameworks"), name, "bin/python").absolute()
    if name != "trl" and not path.exists():
        pytest.skip(f"`make frameworks` installs {name}")
    return sys.executable if name == "trl" else str(path)


def run(command, folder, **variables):
    offline = {"HF_HUB_OFFLINE": "1", "AXOLOTL_DO_NOT_TRACK": "1", "HF_HOME": str(folder / "hf")}
    paths = {"PYTHONPATH": str(SOURCE), "PATH": f"{Path(command[0]).parent}:{os.environ['PATH']}"}
    environment = os.environ | offline | paths | variables
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(command, cwd=folder, env=environment, check=False, **output)
    assert done.returncode == 0, done.stdout[-6000:]
    return done.stdout


def write_inputs(folder):
    """Returns the model, which has random weights and a token for each byte."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, []))
    words.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)
    tokenizer.chat_template = "{% for each in messages %}{{ each.content }}</s>{% endfor %}"
    tokenizer.save_pretrained(folder / "model")
    torch.manual_seed(0)
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=259, num_hidden_layers=6, **shape)
    (model := transformers.LlamaForCausalLM(config)).save_pretrained(folder / "model")
    (folder / "data").mkdir()
    sums = [{"instruction": f"{n} + 1?", "output": f"It is {n + 1}."} for n in range(64)]
    texts = [{"text": " ".join(row.values())} for row in sums]
    for name, rows in (("sums.jsonl", sums), ("data/train.jsonl", texts)):
        (folder / name).write_text("\n".join(map(json.dumps, rows)))
    columns = {"prompt": "instruction", "response": "output"}
    listing = {"sums": {"file_name": "sums.jsonl", "columns": columns}}
    (folder / "dataset_info.json").write_text(json.dumps(listing))
    (folder / "zero3.json").write_text(json.dumps(ZERO3_OFFLOAD))
    return model


@pytest.mark.parametrize("name", JOBS)
def test_it_trains_through_swap_and_saves_a_plain_model(name, tmp_path):
    python, (ranks, command, settings) = python_of(name), JOBS[name]
    before = weights_of(write_inputs(tmp_path))
    (tmp_path / "job.yaml").write_text(json.dumps(settings))
    budgets = f"--nproc {ranks} --gpu-memory 8MiB --host-memory 40MiB --swap-dir swap"
    line = [python, "-m", "fastoffload", "run", *budgets.split(), *command.split()]
    output = run(line, tmp_path, CUDA_VISIBLE_DEVICES="")
    written = re.findall(r"offload/swap_write_gib\W+([\d.e-]+)", output)
    assert len(written) >= 3 and float(written[-1]) > 0, output[-6000:]
    saved = max((tmp_path / "out").rglob("config.json"), key=os.path.getmtime).parent
    after = weights_of(
        transformers.AutoModelForCausalLM.from_pretrained(saved, dtype=torch.float32)
    )
    for key, values in before.items():
        moved = (after[key][: len(values)] - values).abs().max()
        assert 1e-4 < moved < 1e-2, key


LOOP = """
import json, sys, deepspeed, torch, transformers
torch.manual_seed(0)
dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
config = transformers.GPT2Config(n_layer=2, n_embd=64, n_head=4, vocab_size=64, **dropouts)
model = transformers.GPT2LMHeadModel(config)
engine, *_ = deepspeed.initialize(model=model, config="ds.json")
rows = []
for tokens in torch.randint(8, (100, 4, 16)).to(engine.device):
    loss = engine(tokens, labels=tokens).loss
    rows.append([engine.get_lr()[0], loss.item()])
    engine.backward(loss)
    engine.step()
json.dump(rows, open(sys.argv[1], "w"))
"""
# DeepSpeed would open a port, and on a CPU compile its own collectives.
ALONE = """
import sys, deepspeed.comm.torch, torch.distributed as dist
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
"""


def test_a_loop_on_deepspeeds_api_trains_as_under_deepspeed(tmp_path):
    python, half = python_of("deepspeed"), "fp16" if torch.cuda.is_available() else "bf16"
    schedule = {"warmup_max_lr": 1e-3, "warmup_num_steps": 10, "total_num_steps": 50}
    file = {
        "train_batch_size": 8,
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 0.5,
        half: {"enabled": True} | ({"initial_scale_power": 8} if half == "fp16" else {}),
        "zero_optimization": {"stage": 2},
        "optimizer": {"type": "AdamW", "params": {"weight_decay": 0.1, "torch_adam": True}},
        "scheduler": {"type": "WarmupDecayLR", "params": schedule},
    }
    (tmp_path / "ds.json").write_text(json.dumps(file))
    (tmp_path / "loop.py").write_text(LOOP)
    run([python, "-m", "fastoffload", "run", "--nproc=1", "loop.py", "ours.json"], tmp_path)
    (tmp_path / "loop.py").write_text(ALONE + LOOP)
    run(
        [python, "loop.py", "theirs.json"],
        tmp_path,
        RANK="0",
        LOCAL_RANK="0",
        WORLD_SIZE="1",
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
    )
    ours, theirs = (
        torch.tensor(json.loads((tmp_path / f"{n}.json").read_text()), dtype=torch.float64)
        for n in ("ours", "theirs")
    )
    print("largest gaps in the rate and the loss:", (ours - theirs).abs().amax(0).tolist())
    assert ours[:, 0].tolist() == theirs[:, 0].tolist()
    assert theirs[0, 1] - theirs[-1, 1] > 1
    torch.testing.assert_close(
        ours[:, 1], theirs[:, 1], rtol=0, atol=2e-3 if half == "fp16" else 1e-2
    )
