"""Users' code that touches weights and gradients around Trainer's loop."""

import copy

import pytest
import torch
import transformers

import fastoffload
from support import assert_close_weights, assert_same_bits, tiny_gpt2, weights_of
from support.models import without_dropout
from support.trainers import assert_train_alike, both, train_alike, trainer_for

PLACEMENTS = ["all-swap", "device"]


def callback(**events):
    """Each event's function is given the step and the keyword arguments."""

    def method(function):
        return lambda self, args, state, control, **given: function(state.global_step, **given)

    methods = {name: method(function) for name, function in events.items()}
    return type("Callback", (transformers.TrainerCallback,), methods)()


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_new_embedding_rows_before_training_and_in_a_callback(placement, device, tmp_path):
    def fill_rows(step, model, **_):
        weight = model.get_input_embeddings().weight
        weight.data[300:] = weight.data[:300].mean(0)
        weight.data[step] *= 2

    stock, ours = both(tiny_gpt2, device, tmp_path, placement)
    for trainer in (stock, ours):
        trainer.evaluate()  # So that the model is already on the engine.
        trainer.model.resize_token_embeddings(304, mean_resizing=False)
        trainer.add_callback(callback(on_train_begin=fill_rows, on_step_end=fill_rows))
    train_alike(stock, ours)
    assert ours.model.lm_head.weight is ours.model.transformer.wte.weight
    assert_close_weights(ours.model, stock.model)


def test_resizing_during_training_is_refused_and_changes_nothing(device, tmp_path):
    def resize(step, model, **_):
        before = weights_of(model)
        with pytest.raises(fastoffload.UnsupportedError, match=r"wte\.weight is being trained"):
            model.resize_token_embeddings(304, mean_resizing=False)
        assert_same_bits(weights_of(model), before)

    trainer = trainer_for(tiny_gpt2(), device, tmp_path, max_steps=2)
    trainer.add_callback(callback(on_step_end=resize))
    assert trainer.train().global_step == 2


def test_a_callback_reads_the_clipped_gradients(device, tmp_path):
    def read_into(seen):
        def read(step, model, optimizer, **_):
            gradient = getattr(optimizer, "gradient", lambda param: param.grad.cpu().clone())
            seen.append([(gradient(p), p.grad.cpu().clone()) for p in model.parameters()])

        return callback(on_pre_optimizer_step=read)

    trainers, seen = both(tiny_gpt2, device, tmp_path, max_grad_norm=0.5), ([], [])
    for trainer, gradients in zip(trainers, seen, strict=True):
        trainer.add_callback(read_into(gradients))
    train_alike(*trainers)
    assert len(seen[1]) == 4
    torch.testing.assert_close(seen[1], seen[0], rtol=1e-3, atol=1e-6)


def test_a_callback_thaws_the_body_and_freezes_a_layer_as_in_stock(device, tmp_path):
    def thaw(step, model, **_):
        model.transformer.h.requires_grad_(step >= 2)
        model.transformer.wpe.requires_grad_(step % 2 == 0)

    trainers = both(tiny_gpt2, device, tmp_path)
    for trainer in trainers:
        trainer.optimizer = torch.optim.AdamW(trainer.model.parameters(), 1e-3, eps=1e-5)
        trainer.model.transformer.h.requires_grad_(False)
        trainer.add_callback(callback(on_step_end=thaw))
    assert_train_alike(*trainers)


def whole(model):
    return torch.compile(model, backend="eager")


def in_place(model):
    model.compile(backend="eager")
    return model


def one_layer(model):
    model.transformer.h[1].compile(backend="eager")
    return model


def forward_only(model):
    model.forward = torch.compile(model.forward, backend="aot_eager")
    return model


@pytest.mark.parametrize("compile_it", [whole, in_place, one_layer, forward_only])
def test_a_compiled_model_is_refused_by_name(compile_it, device, tmp_path):
    trainer = trainer_for(compile_it(tiny_gpt2()), device, tmp_path, remove_unused_columns=False)
    with pytest.raises(fastoffload.UnsupportedError, match=r"torch\.compile"):
        trainer.train()


@pytest.mark.parametrize("compile_it", [whole, in_place, one_layer, forward_only])
def test_compiling_a_model_that_is_on_the_engine_is_refused_too(compile_it, device, tmp_path):
    trainer = trainer_for(tiny_gpt2(), device, tmp_path)
    trainer.evaluate()
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=r"torch\.compile has reached a weight"):  # Wrapped.
        compile_it(trainer.model)(torch.arange(8, device=device)[None])


def test_generation_with_a_static_cache_does_not_compile(device, tmp_path):
    generated = []
    for trainer in both(tiny_gpt2, device, tmp_path):
        trainer.evaluate()
        compiling = transformers.CompileConfig()
        compiling._compile_all_devices = True
        is_ours = isinstance(trainer, fastoffload.TrainerMixin)
        settings = (
            {"cache_implementation": "static", "compile_config": compiling} if is_ours else {}
        )
        prompt = torch.arange(2, 8, device=device)[None]
        generated.append(trainer.model.generate(prompt, max_new_tokens=3, **settings).tolist())
    assert generated[1] == generated[0]


def test_a_quantised_weight_is_refused_by_name(device, tmp_path):
    class Int8Params(torch.nn.Parameter):
        pass

    model = tiny_gpt2()
    layer = model.transformer.h[0].mlp.c_fc
    layer.weight = Int8Params(layer.weight.to(torch.int8), requires_grad=False)
    with pytest.raises(fastoffload.UnsupportedError, match=r"c_fc\.weight is a Int8Params"):
        trainer_for(model, device, tmp_path).train()


@pytest.mark.parametrize(("placement", "sync_each_batch"), [("all-swap", False), ("device", True)])
def test_four_micro_batches_equal_one_batch_of_four(placement, sync_each_batch, device, tmp_path):
    models = [without_dropout(tiny_gpt2()) for _ in range(2)]
    whole = {"cls": transformers.Trainer, "per_device_train_batch_size": 4}
    syncing = {"sync_each_batch": sync_each_batch}
    apart = {
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 4,
        "accelerator_config": {"gradient_accumulation_kwargs": syncing},
    }
    assert_train_alike(
        trainer_for(models[0], device, tmp_path, **whole),
        trainer_for(models[1], device, tmp_path, placement, **apart),
    )


def test_xlnets_unused_parameters_get_no_decay_and_no_stale_gradient(device, tmp_path):
    def xlnet():
        torch.manual_seed(0)
        config = transformers.XLNetConfig(
            vocab_size=300, d_model=32, n_layer=2, n_head=2, d_inner=32
        )
        return transformers.XLNetLMHeadModel(config)

    stock, ours = both(xlnet, device, tmp_path)
    unused = copy.deepcopy(ours.model.transformer.mask_emb.detach())
    assert_train_alike(stock, ours)
    assert_same_bits(ours.model.transformer.mask_emb.detach().cpu(), unused)
    assert ours.model.transformer.mask_emb.grad is None
