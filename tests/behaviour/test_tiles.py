"""Training with the loss, the MLPs and the norms in tiles."""

import peft
import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint

import fastoffload
from support import (
    CPU,
    Net,
    adamw,
    assert_close_weights,
    assert_same_bits,
    batches,
    logged,
    offload,
    stock,
    tiny_gpt2,
    tiny_mixtral,
    train,
    weights_of,
)
from support import ranks as rank_support
from support.adapters import llama, lora
from support.features import LargestTensor, small_tiles, spill_activations
from support.launch import launch
from support.trainers import assert_train_alike, both, train_alike


@pytest.fixture
def tiles(monkeypatch):
    small_tiles(monkeypatch)
    monkeypatch.setenv("FASTOFFLOAD_TILE_ABOVE", "0")


def with_auxiliary_loss():
    model = tiny_mixtral()
    model.config.output_router_logits = True
    return model


def capped_gemma():
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 96, "head_dim": 8, "num_hidden_layers": 2}
    config = transformers.Gemma2Config(**shape, vocab_size=300, final_logit_softcapping=0.5)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def checkpointing(reentrant):
    kwargs = {"use_reentrant": reentrant}
    return {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": kwargs}


@pytest.mark.usefixtures("tiles")
@pytest.mark.parametrize(
    ("build", "settings"),
    [
        (llama, checkpointing(False)),
        (tiny_gpt2, checkpointing(True)),
        (capped_gemma, {"gradient_accumulation_steps": 2}),
        (with_auxiliary_loss, {}),
        (lambda: peft.get_peft_model(llama(), lora()), checkpointing(False)),
    ],
    ids=["llama", "gpt2", "gemma2", "mixtral", "lora"],
)
def test_trainer_matches_stock_and_never_holds_the_logits(build, settings, device, tmp_path):
    reference, ours = both(build, device, tmp_path, max_steps=2, eval_strategy="steps", **settings)
    assert_train_alike(reference, ours)
    tokens = torch.randint(300, (3, 24), device=device)
    with LargestTensor() as seen:
        ours.model.train()(input_ids=tokens, labels=tokens).loss.backward()
        ours.prediction_step(ours.model, {"input_ids": tokens, "labels": tokens}, True)
    assert 0 < seen.rows[300] <= 64  # A tile, or the head's gradient.


@pytest.mark.usefixtures("tiles")
def test_label_smoothing_and_metrics_get_the_logits(device, tmp_path):
    trainers = both(llama, device, tmp_path, max_steps=2, label_smoothing_factor=0.1)
    assert_train_alike(*trainers)
    expected, actual = (each.predict(each.eval_dataset).predictions for each in trainers)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    prompt = torch.arange(3, 19, device=device)[None]
    assert_same_bits(
        *(t.model.generate(prompt, max_new_tokens=3, logits_to_keep=0) for t in trainers)
    )


@pytest.mark.usefixtures("tiles")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_group_in_16_bits_trains_as_it_does_whole(precision, device, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTOFFLOAD_MICRO_BATCH_GROUP", "2")
    settings = {precision: True, "gradient_accumulation_steps": 2, "max_steps": 2}
    trainers = []
    for above in ("never", "0"):
        monkeypatch.setenv("FASTOFFLOAD_TILE_ABOVE", above)
        trainers.append(both(llama, device, tmp_path, **settings, **checkpointing(False))[1])
    train_alike(*trainers)
    for key in ("loss", "grad_norm"):
        assert logged(trainers[1], key) == pytest.approx(logged(trainers[0], key), rel=3e-3)


@pytest.mark.usefixtures("tiles")
def test_tiles_move_no_more_bytes_and_placement_changes_no_bit(device, tmp_path):
    def trained(placement, **settings):
        model, optimizer = offload(Net(reentrant=False), device, tmp_path, placement, **settings)
        losses = train(model, optimizer, batches(2, device))
        optimizer.synchronize()
        return (losses, weights_of(model)), optimizer.stats()

    (tiled, traffic), (_, whole_traffic) = trained("ram"), trained("ram", tile_above="never")
    assert traffic["d2h_bytes"] == whole_traffic["d2h_bytes"]
    assert traffic["h2d_bytes"] <= 1.5 * whole_traffic["h2d_bytes"]
    if device.type == "cpu":  # A GPU sums an embedding's gradient in any order.
        assert_same_bits(trained("device-state")[0], tiled)


@pytest.mark.usefixtures("tiles")
@pytest.mark.parametrize("placement", ["ram", "device-state"])
def test_logits_that_are_read_after_the_step_are_those_of_the_pass(placement, device, tmp_path):
    (tokens,), found = batches(1, device), []
    for model, optimizer in (stock(llama(), device), offload(llama(), device, tmp_path, placement)):
        output = model(input_ids=tokens, labels=tokens)
        output.loss.backward()
        optimizer.step()
        model(input_ids=tokens)
        found.append(output.logits)
    torch.testing.assert_close(found[1], found[0], check_stride=True)


@pytest.mark.usefixtures("tiles")
def test_hooks_and_inference_mode_see_what_they_do_in_torch(device, tmp_path):
    (tokens,), found = batches(1, device), []
    for model, _ in (stock(llama(), device), offload(llama(), device, tmp_path, "ram")):
        found.append(seen := [])
        mlp = model.model.layers[1].mlp
        mlp.up_proj.register_forward_hook(lambda _, __, output, to=seen: to.append(output))
        for module in (mlp, model.lm_head):
            module.register_full_backward_hook(lambda _, *grads, to=seen: to.append(grads))
        model(input_ids=tokens, labels=tokens).loss.backward()
        with torch.inference_mode():
            output = model(input_ids=tokens, labels=tokens)
        seen += [output.loss, output.logits]
    torch.testing.assert_close(found[1], found[0])


class AddsInPlace(Net):
    """Torch allows it, since what an MLP saves is not its input."""

    def __init__(self, reentrant):
        super().__init__(depth=2, reentrant=reentrant)
        for layer in self.layers:
            layer.insert(0, torch.nn.Tanh())

    def hidden(self, tokens, skip=()):
        def layers(x):
            x = x * 2
            for layer in self.layers:
                x += layer(x)
            return x

        x = self.embed(tokens)
        if self.reentrant is None:
            return layers(x)
        return checkpoint(layers, x, use_reentrant=self.reentrant)


@pytest.mark.usefixtures("tiles")
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_residual_that_is_added_in_place_matches_stock(reentrant, device, tmp_path):
    source, (tokens,), found = AddsInPlace(reentrant), batches(1, device), []
    for model, _ in (stock(source, device), offload(source, device, tmp_path, "ram")):
        with LargestTensor() as seen:
            (loss := model(tokens)).backward()
        found.append([loss, *(param.grad.cpu().clone() for param in model.parameters())])
    torch.testing.assert_close(found[1], found[0])
    assert seen.rows[101] == 7


@pytest.mark.usefixtures("tiles")
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_stays_whole(tmp_path):
    source = torch.nn.ModuleList([torch.nn.LayerNorm(8), torch.nn.Linear(8, 32)])
    rows = torch.nested.nested_tensor([torch.randn(9, 8), torch.randn(20, 8)])
    model, _ = offload(source, CPU, tmp_path, "ram")
    assert_same_bits(*(each[0](rows).unbind() for each in (model, source)))


def test_a_gpu_memory_below_the_size_of_the_logits_is_honoured_with_no_gpu(capsys):
    vocabulary, shape = 2000, (24, 257)
    source, data = Net(8, 1, vocabulary), batches(1, CPU, vocabulary, shape)
    reference, its_optimizer = stock(source, CPU)
    config = fastoffload.Config(gpu_memory="32MiB")  # The logits take 47.
    model, optimizer = fastoffload.prepare(source, adamw(source), config, device=CPU)
    assert "the loss above 1,026" in capsys.readouterr().err
    with LargestTensor() as seen:
        losses, _ = train(model, optimizer, data)
    assert 4 * seen.rows[vocabulary] * vocabulary * 4 < 32 << 20  # Four at once, in fp32.
    assert losses == pytest.approx(train(reference, its_optimizer, data)[0])
    assert_close_weights(model, reference)


@pytest.mark.parametrize(
    ("before", "after", "is_tiled"),
    [
        ({"gpu_memory": "256KiB"}, {"gpu_memory": "1GiB"}, True),
        ({"gpu_memory": "256KiB", "tile_above": "never"}, {"gpu_memory": "256KiB"}, False),
        ({}, {"gpu_memory": "256KiB"}, False),
        ({"tile_above": 2**63}, {"gpu_memory": "256KiB"}, False),
    ],
    ids=["tiled", "never", "no budget", "out of reach"],
)
def test_a_resume_keeps_the_tiles_or_their_absence(
    before, after, is_tiled, tmp_path, monkeypatch, capsys
):
    small_tiles(monkeypatch)
    data = batches(2, CPU)

    def prepared(settings):
        model = Net()
        config = fastoffload.Config(**settings)
        return fastoffload.prepare(model, adamw(model), config, device=CPU)

    first = prepared(before)
    train(*first, data[:1])
    fastoffload.save_checkpoint(tmp_path / "saved", *first)
    resumed = prepared(after)
    fastoffload.load_checkpoint(tmp_path / "saved", *resumed)
    assert "keeping the checkpoint's tile_above" in capsys.readouterr().err
    with LargestTensor() as seen:
        assert train(*resumed, data[1:]) == train(*first, data[1:])
    assert (seen.rows[101] == 7) == is_tiled
    assert_same_bits(weights_of(resumed[0]), weights_of(first[0]))


def trains_like_ddp(device, folder):
    with pytest.MonkeyPatch.context() as patch:
        small_tiles(patch)
        spill_activations(patch)
        source, data = Net(reentrant=False), rank_support.my_batches(2, device)
        reference = rank_support.ddp(source, device)
        ours = rank_support.offload(source, device, folder, tile_above=0)
        torch.testing.assert_close(train(*ours, data), train(*reference, data), rtol=1e-4, atol=0)
        assert ours[1]._engine.activation_budget.offload.most_nbytes
        assert_close_weights(ours[0], reference[0].module)


@pytest.mark.slow
def test_two_ranks_that_tile_and_offload_match_ddp(device, tmp_path):
    launch(trains_like_ddp, 2, device, tmp_path, device=device)
