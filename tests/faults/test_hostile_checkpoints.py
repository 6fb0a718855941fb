"""Checkpoints are untrusted input.

A spoilt file comes with checksums that agree, as a forger's would. It must be refused with nothing
changed, or load as the safetensors library and `json` read it.
"""

import base64
import copy
import json
import os
import shutil
import tracemalloc
import warnings
import zlib

import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import fastoffload
from fastoffload._engine.engine import Engine
from support import CPU, mutations, offload, tiny_gpt2, train, weights_of
from support.checkpoints import make_trainer, whole_state

MANIFEST, WEIGHTS, EXTRA = "fastoffload.json", "model.safetensors", "extra.json"
STATE, INDEX = "optimizer/state-00001-of-00001.safetensors", f"{WEIGHTS}.index.json"
NAMES = ["0.weight", "0.bias", "1.weight"]


def split(data):
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def joined(header, body):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


def sealed(files):
    """None of them is longer than a block."""
    listed = {
        name: {"nbytes": len(data), "crc32": f"{zlib.crc32(data):08x}" if data else ""}
        for name, data in files.items()
        if name != MANIFEST
    }
    return files | {MANIFEST: json.dumps({"version": 2, "files": listed}).encode()}


def plain(value):
    """The tagged JSON of docs/checkpoints.md. A tensor becomes its shape and bytes."""
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        [(tag, body)] = value.items()
        if tag == "tensor":
            return "tensor", tuple(body[1]), base64.b64decode(body[2])
        return {"tuple": tuple, "dict": dict}[tag](plain(body))
    return value


def comparable(value):
    if isinstance(value, torch.Tensor):
        return "tensor", tuple(value.shape), bytes(value.untyped_storage())
    if isinstance(value, dict):
        return {comparable(key): comparable(item) for key, item in value.items()}
    return type(value)(map(comparable, value)) if isinstance(value, list | tuple) else value


def assert_equal_values(actual, expected):
    assert actual.keys() == expected.keys()
    for name, found in actual.items():
        wanted = expected[name].to(found.dtype).reshape(found.shape)
        if not torch.equal(found, wanted):
            torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True, msg=name)


class Victim:
    """An fp16 job with two groups, and the files of a checkpoint that it saved a step ago."""

    def __init__(self, folder):
        def two_groups(model):
            groups = [{"params": model[0].parameters()}, {"params": model[1].parameters()}]
            return torch.optim.AdamW(groups, lr=0.01)

        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, bias=False))
        self.pair = offload(
            model, CPU, folder, "ram", two_groups, torch.float16, initial_loss_scale=8
        )
        self.folder, self.path = folder, folder / "given"
        self.step()
        extra = {"at": (1, None), "rng": torch.arange(3), "schedule": {"lrs": [0.1], 2: "b"}}
        fastoffload.save_checkpoint(self.path, *self.pair, extra=extra)
        self.files = {n: (self.path / n).read_bytes() for n in (MANIFEST, WEIGHTS, STATE, EXTRA)}
        self.saved = whole_state(*self.pair)
        self.step()
        self._own = copy.deepcopy([each.state_dict() for each in self.pair])
        self.before = whole_state(*self.pair), self.groups()

    def step(self):
        train(*self.pair, [torch.ones(2, 4).half()], loss_of=lambda model, x: model(x).sum())

    def groups(self):
        groups = self.pair[1].param_groups
        return [{k: comparable(v) for k, v in group.items() if k != "params"} for group in groups]

    def reset(self):
        for group in self.pair[1].param_groups:
            for key in group.keys() - {"params"}:
                del group[key]
        self.pair[1].zero_grad()
        for each, own in zip(self.pair, self._own, strict=True):
            each.load_state_dict(copy.deepcopy(own))

    def put(self, files):
        shutil.rmtree(self.path)
        for name, data in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(data)

    def load(self, files=None, check=None):
        """The refusal, if there is one. Otherwise `check(extra)` runs, and then a step."""
        if files:
            self.put(files)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                extra = fastoffload.load_checkpoint(self.path, *self.pair)
        except (fastoffload.ConfigError, fastoffload.UnsupportedError) as error:
            assert any(each in str(error) for each in (str(self.path), "Set ", "Upgrade")), error
            assert_equal_values(whole_state(*self.pair), self.before[0])
            assert self.groups() == self.before[1]
            return str(error)
        try:
            assert isinstance(extra, dict)
            (check or self.is_as_saved)(extra)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.step()
        finally:
            self.reset()
        return None

    def is_as_saved(self, _):
        assert_equal_values(whole_state(*self.pair), self.saved)

    def is_as_the_library_reads(self, _):
        def read(name):
            try:
                return safetensors.torch.load((self.path / name).read_bytes())
            except safetensors.SafetensorError:  # Its JSON is the stricter.
                return safetensors.torch.load(self.files[name])

        tensors = read(WEIGHTS) | read(STATE)
        for key in ("loss_scale_clean_steps", "loss_scale_forgiven"):
            tensors.pop(key, None)
        found = whole_state(*self.pair)
        absent = {  # A weight alone has no low half, and bf16 has no loss scale.
            key: torch.zeros_like(value) if "low" in key else self.before[0][key]
            for key, value in found.items()
            if "low" in key or key == "loss_scale"
        }
        assert_equal_values(found, absent | tensors)


@pytest.fixture(scope="module")
def victim(tmp_path_factory):
    return Victim(tmp_path_factory.mktemp("hostile"))


def spoilt_json(draw, data):
    if draw(st.integers(0, 4)) == 4:
        return draw(mutations.byte_strings(data))
    return json.dumps(draw(mutations.trees(json.loads(data)))).encode()


def in_the_manifest(victim, draw):
    return victim.load(victim.files | {MANIFEST: spoilt_json(draw, victim.files[MANIFEST])})


def in_a_header(victim, draw):
    name = draw(st.sampled_from([STATE, WEIGHTS]))
    header, body = split(victim.files[name])
    if draw(st.integers(0, 4)) == 4:
        data = joined(header, body)
        data = draw(mutations.byte_strings(data, len(data) - len(body)))
    else:
        data = joined(draw(mutations.trees(header)), body)
    return victim.load(sealed(victim.files | {name: data}), victim.is_as_the_library_reads)


def with_groups(victim, groups):
    header, body = split(victim.files[STATE])
    header["__metadata__"]["param_groups"] = json.dumps(groups)
    return sealed(victim.files | {STATE: joined(header, body)})


def saved_groups(victim):
    return json.loads(split(victim.files[STATE])[0]["__metadata__"]["param_groups"])


def in_the_groups(victim, draw):
    groups = draw(mutations.trees(saved_groups(victim)))

    def check(extra):
        victim.is_as_saved(extra)
        for found, own, saved in zip(victim.groups(), victim.before[1], plain(groups), strict=True):
            settings = {key: v for key, v in saved.items() if key not in ("params", "param_names")}
            assert repr(found) == repr(own | settings)

    return victim.load(with_groups(victim, groups), check)


def with_tensors(victim, changes):
    metadata = split(victim.files[STATE])[0]["__metadata__"]
    tensors = safetensors.torch.load(victim.files[STATE]) | changes
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    return sealed(victim.files | {STATE: safetensors.torch.save(kept, metadata)})


def in_the_counters(victim, draw):
    names = ["0.bias/step", "loss_scale", "loss_scale_clean_steps", "loss_scale_forgiven"]
    number = draw(st.sampled_from([n for n in mutations.NUMBERS if n != 10**400]) | st.floats())
    dtypes = [torch.float64, torch.int64, torch.float16, torch.uint8, torch.bool]
    tensor = torch.full(draw(st.sampled_from([(), (1,), (2,), (0,)])), float(number), dtype=float)
    changes = {draw(st.sampled_from(names)): tensor.to(draw(st.sampled_from(dtypes)))}
    return victim.load(with_tensors(victim, changes), victim.is_as_the_library_reads)


def in_the_extra(victim, draw):
    data = spoilt_json(draw, victim.files[EXTRA])

    def check(extra):
        victim.is_as_saved(extra)
        assert repr(comparable(extra)) == repr(plain(json.loads(data)))

    return victim.load(sealed(victim.files | {EXTRA: data}), check)


def sharded(victim):
    tensors = safetensors.torch.load(victim.files[WEIGHTS])
    places = {name: f"model-{index}.safetensors" for index, name in enumerate(NAMES)}
    files = {place: safetensors.torch.save({n: tensors[n]}) for n, place in places.items()}
    files[INDEX] = json.dumps({"metadata": {}, "weight_map": places}).encode()
    # Where a name that left the directory would lead.
    others = {name: tensor + 1 for name, tensor in tensors.items()}
    safetensors.torch.save_file(others, victim.folder / "outside.safetensors")
    return files | {name: victim.files[name] for name in (STATE, EXTRA)}


def in_the_index(victim, draw):
    files = sharded(victim)
    return victim.load(sealed(files | {INDEX: spoilt_json(draw, files[INDEX])}))


def as_pickle(victim, spoil):
    """Format 1, which has no manifest."""
    victim.put(victim.files)
    fastoffload.load_checkpoint(victim.path, *victim.pair)
    state = copy.deepcopy(victim.pair[1].state_dict())
    victim.reset()
    victim.put({WEIGHTS: victim.files[WEIGHTS]})
    state = spoil(state)
    torch.save(state, victim.path / "optimizer.pt")
    return state


ODD_TENSORS = [
    torch.empty(4, device="meta"),
    torch.ones(4).to_sparse(),
    torch.ones(1).expand(1 << 40),
    torch.ones(4, dtype=torch.complex128),
    torch.ones(4, dtype=torch.int64),
]


def in_a_pickle(victim, draw):
    values = st.sampled_from(ODD_TENSORS) | mutations.VALUES
    state = as_pickle(victim, lambda state: draw(mutations.trees(state, values)))

    def check(_):
        indices = [index for group in state["param_groups"] for index in group["params"]]
        found = whole_state(*victim.pair)
        expected = {name: victim.saved[name] for name in NAMES}
        for name, index in zip(NAMES, indices, strict=True):
            own = state["state"].get(index, {})
            expected |= {f"{name}/{key}": torch.as_tensor(value) for key, value in own.items()}
        names = [name for name in found if name in expected or "low" not in name]
        names.remove("loss_scale")
        assert_equal_values({n: found[n] for n in names}, {n: expected[n] for n in names})

    return victim.load(check=check)


@pytest.mark.parametrize("count", [25, pytest.param(2000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "spoil",
    [
        in_the_manifest,
        in_a_header,
        in_the_groups,
        in_the_counters,
        in_the_extra,
        in_the_index,
        in_a_pickle,
    ],
)
def test_a_mutated_file_loads_rightly_or_changes_nothing(spoil, count, victim):
    refusals = []

    @settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def holds(data):
        refusals.append(spoil(victim, data.draw))

    holds()
    print(f"{spoil.__name__}: {refusals.count(None)} of {len(refusals)} loaded")
    assert any(refusals)


def test_the_files_that_are_mutated_load_as_they_are(victim):
    assert victim.load(sealed(victim.files), victim.is_as_the_library_reads) is None
    assert victim.load(sealed(sharded(victim))) is None
    as_pickle(victim, lambda state: state)
    assert victim.load() is None


def setting(key, value):
    def spoil(victim):
        groups = saved_groups(victim)
        groups[1]["dict"].append([key, value])
        return with_groups(victim, groups)

    return spoil


def tensor(name, value):
    given = None if value is None else torch.tensor(value, dtype=torch.float64)
    return lambda victim: with_tensors(victim, {name: given})


def header(name, change):
    def spoil(victim):
        fields, body = split(victim.files[name])
        change(fields)
        return sealed(victim.files | {name: joined(fields, body)})

    return spoil


def moment(**changes):
    return header(STATE, lambda fields: fields["0.weight/exp_avg"].update(changes))


def manifest(change):
    def spoil(victim):
        fields = json.loads(victim.files[MANIFEST])
        change(fields)
        return victim.files | {MANIFEST: json.dumps(fields).encode()}

    return spoil


def listing(name):
    return manifest(lambda fields: fields["files"].update({name: {"nbytes": 0, "crc32": ""}}))


def replaced(name, data):
    return lambda victim: sealed(victim.files | {name: data})


def renamed(fields):
    for name in [name for name in fields if name.startswith("0.bias/")]:
        fields[f"_{name}"] = fields.pop(name)


def index_of(shard):
    text = json.dumps({"weight_map": dict.fromkeys(NAMES, shard)}).encode()
    return lambda victim: sealed(sharded(victim) | {INDEX: text})


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (setting("lr", "fast"), "lr='fast'"),
        (setting("lr", float("nan")), "lr=nan"),
        (setting("betas", [0.9, 1]), "betas=[0.9, 1]"),
        (setting("eps", -1), "eps=-1"),
        (setting("params", [0]), "state for 1.weight"),
        (tensor("0.bias/step", 1.5), "1.5 for the step of 0.bias"),
        (tensor("0.bias/step", 2**64), "for the step of 0.bias"),
        (tensor("loss_scale", 1e-300), "loss scale of 1e-300"),
        (tensor("loss_scale", None), "no single number for loss_scale"),
        (tensor("0.bias/master_low", 0), "unknown or saved twice"),
        (header(STATE, renamed), "state for _0.bias"),
        (header(WEIGHTS, lambda h: h.update({"1.weight": h["0.weight"]})), "gap or an overlap"),
        (header(WEIGHTS, lambda h: h["0.bias"].update(dtype="I32")), "0.bias as torch.int32"),
        (tensor("0.weight/exp_avg", None), "no exp_avg for 0.weight"),
        (tensor("0.weight/step", None), "step of 0.weight"),
        (header(STATE, lambda h: h.pop("__metadata__")), "parameter groups"),
        (header(WEIGHTS, lambda h: h.update(other=h.pop("0.weight"))), "no 0.weight"),
        (moment(shape=[1 << 40] * 2), "do not fit"),
        (moment(shape=[-1]), "no valid description"),
        (moment(shape=[2, 8]), "[2, 8], not"),
        (moment(dtype="I32"), "as torch.int32"),
        (moment(data_offsets=[0, 1 << 50]), "ends at"),
        (manifest(lambda m: m.update(version=3)), "version 3"),
        (manifest(lambda m: m.update(files=[])), MANIFEST),
        (manifest(lambda m: m["files"][STATE].update(nbytes=1 << 70)), "no valid size"),
        (manifest(lambda m: m["files"].pop(STATE)), "every rank's"),
        (lambda v: v.files | {MANIFEST: v.files[MANIFEST][:30]}, "JSON"),
        (lambda v: v.files | {MANIFEST: b"[" * 10**5}, MANIFEST),
        (listing("../x"), "not a file within"),
        (listing("/x"), "not a file within"),
        (replaced(WEIGHTS, b""), WEIGHTS),
        (replaced(EXTRA, b'{"tuple": []}'), "not a dict"),
        (index_of("absent.safetensors"), "absent.safetensors"),
        (index_of("../outside.safetensors"), "not a file within"),
        (index_of("optimizer/../../outside.safetensors"), "not a file within"),
        (lambda v: index_of(str(v.folder / "outside.safetensors"))(v), "not a file within"),
        (index_of("\ud800.safetensors"), "not a file within"),
        (index_of("x" * 300), "cannot be opened"),
    ],
)
def test_what_would_train_wrongly_or_leave_the_directory_is_named(spoil, named, victim):
    assert named in victim.load(spoil(victim))


@pytest.mark.parametrize("name", [WEIGHTS, EXTRA, "optimizer.pt", "pytorch_model.bin"])
def test_a_pipe_a_directory_or_a_broken_link_in_a_files_place_is_refused(name, victim):
    for make in (os.mkfifo, os.mkdir, lambda path: path.symlink_to(path)):
        as_pickle(victim, lambda state: state)
        (victim.path / (WEIGHTS if "model" in name else name)).unlink(missing_ok=True)
        make(victim.path / name)
        refusal = victim.load()
        assert name in refusal
        assert make is not os.mkfifo or "not a regular file" in refusal


def test_absurd_sizes_are_refused_before_anything_is_allocated(victim):
    def grown(name, start, nbytes):
        victim.put({WEIGHTS: victim.files[WEIGHTS], name: start})
        os.truncate(victim.path / name, nbytes)  # A hole, which takes no disk.

    def a_huge_weight():
        fields = {"0.weight": {"dtype": "F16", "shape": [1 << 39], "data_offsets": [0, 1 << 40]}}
        start = joined(fields, b"")
        grown(WEIGHTS, start, len(start) + (1 << 40))

    def a_huge_listed_file():
        listed = {"big": {"nbytes": 1 << 38, "crc32": "0" * (8 << 16)}}
        grown("big", b"", 1 << 38)
        (victim.path / MANIFEST).write_text(json.dumps({"version": 2, "files": listed}))

    huge_tensor = json.dumps({"dict": [["a", {"tensor": ["F32", [1 << 40], ""]}]]}).encode()
    for make, named in [
        (lambda: grown(MANIFEST, b"{", 1 << 40), "far more than"),
        (lambda: grown(WEIGHTS, (1 << 39).to_bytes(8, "little"), 1 << 40), "claims a header"),
        (a_huge_weight, f"of shape [{1 << 39}]"),
        (a_huge_listed_file, "does not match its checksum"),
        (lambda: victim.put(sealed(victim.files | {EXTRA: huge_tensor})), "0 bytes for the shape"),
    ]:
        make()
        tracemalloc.start()
        try:
            assert named in victim.load()
            assert tracemalloc.get_traced_memory()[1] < 4 << 20
        finally:
            tracemalloc.stop()
    victim.put(victim.files)


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_links_are_followed_to_read_and_never_to_write(has_hard_links, victim, monkeypatch):
    """Laid out as the Hub's cache, with two links that someone has added."""
    blobs = victim.folder / f"blobs-{has_hard_links}"
    blobs.mkdir()
    victim.put(victim.files)
    for index, name in enumerate(victim.files):
        (victim.path / name).rename(blobs / str(index))
        (victim.path / name).symlink_to(os.path.relpath(blobs / str(index), victim.path / name)[3:])
    added = {"file": blobs / "0", "folder": blobs}
    for name, target in added.items():
        (victim.path / name).symlink_to(target)
    assert victim.load() is None

    def refuse(*_, **__):
        raise PermissionError

    if not has_hard_links:
        monkeypatch.setattr(os, "link", refuse)
    fastoffload.save_checkpoint(victim.path, *victim.pair)
    assert [each.read_bytes() for each in sorted(blobs.iterdir())] == [*victim.files.values()]
    links = {each.name: each.readlink() for each in victim.path.iterdir() if each.is_symlink()}
    assert links == added


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda saved, name: saved.pop(name), "has no base_model"),
        (lambda saved, name: saved.update({name: saved[name].T.contiguous()}), "of shape"),
        (lambda saved, name: saved.update({name: saved[name].int()}), "as torch.int32"),
        (lambda saved, name: saved.update(other=saved[name].clone()), "no place"),
    ],
)
def test_an_adapter_that_does_not_fit_changes_nothing(change, named, tmp_path):
    import peft

    def adapted():
        config = peft.LoraConfig(r=2, target_modules=["0", "1"], init_lora_weights=False)
        base = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        return offload(peft.get_peft_model(base, config), CPU, tmp_path, "ram")

    fastoffload.save_checkpoint(tmp_path / "saved", adapted()[0])
    (tmp_path / "saved" / MANIFEST).unlink()
    path = tmp_path / "saved" / "adapter_model.safetensors"
    saved = safetensors.torch.load(path.read_bytes())
    change(saved, max(saved))
    safetensors.torch.save_file(saved, path)
    pair = adapted()
    before = whole_state(*pair)
    with pytest.raises(fastoffload.ConfigError, match=named):
        fastoffload.load_checkpoint(tmp_path / "saved", pair[0])
    assert_equal_values(whole_state(*pair), before)


def test_a_forged_limit_on_groups_is_refused_or_only_sizes_them(tmp_path, monkeypatch):
    def trainer(**settings):
        model = tiny_gpt2(n_layer=1, n_embd=4, n_head=1)
        return make_trainer(model, tmp_path, "ram", gradient_accumulation_steps=4, **settings)

    def resume(resumed, **saved):
        forged = {
            "fastoffload_settings.json": json.dumps({"micro_batch_group": 4} | saved).encode()
        }
        for name, data in sealed(files | forged).items():
            (path / name).write_bytes(data)
        groups.clear()
        resumed.train(str(path))
        return [size for size in groups if size > 1]

    def recorded(engine, steps, model, real=Engine.run_microbatches):
        groups.append(len(steps))
        return real(engine, steps, model)

    trainer(max_steps=1).train()
    path, groups = tmp_path / "out" / "checkpoint-1", []
    files = {n: (path / n).read_bytes() for n in json.loads((path / MANIFEST).read_text())["files"]}
    monkeypatch.setattr(Engine, "run_microbatches", recorded)
    for value in (0, -1, 0.5, 256.0, float("inf"), float("nan"), "256", None, True, [256], {}):
        refusing = trainer(max_steps=2)
        before = weights_of(refusing.model)
        with pytest.raises(fastoffload.ConfigError, match=f"{path}.*no valid group_elements"):
            resume(refusing, group_elements=value)
        assert_equal_values(weights_of(refusing.model), before)
    # A micro-batch has 64 elements.
    for value, sizes in [
        (1, []),
        (127, []),
        (128, [2, 2]),
        (255, [2, 2]),
        (256, [4]),
        (9**99, [4]),
    ]:
        assert resume(trainer(max_steps=2), group_elements=value) == sizes, value
    assert resume(trainer(max_steps=2), group_elements=9**99, micro_batch_group=9**99) == [4]
