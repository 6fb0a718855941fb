"""Whatever is done to a deferred tensor gives the values and gradients of an ordinary one."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fastoffload import UnsupportedError
from fastoffload._tiles.deferred import Deferred, made_whole
from support.features import LargestTensor

ROWS, WIDTH, CLASSES, TILE = (3, 11), 8, 20, 4
LABELS = torch.randint(CLASSES - 2, ROWS, generator=torch.Generator().manual_seed(0))
LABELS[0, :6] = -100  # A whole tile is ignored.


def loss(logits, labels=LABELS, **options):
    flat = logits.reshape(-1, logits.shape[-1])
    return functional.cross_entropy(flat, labels.flatten().to(logits.device), **options)


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -3 * grad


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x.mul_(2)
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def edited_under_a_view(logits):
    view, scaled = logits.view(-1, CLASSES), logits * 2
    logits[..., 3] = 0.5
    return loss(view) + loss(scaled)


def edited_through_a_view(logits):
    logits[:, 1:].mul_(3)
    return loss(logits)


def read_without_gradients_first(logits):
    with torch.no_grad():
        best, half = logits.argmax(-1), logits / 2
    return loss(logits * half, best)


def returned_by_a_function_then_used(logits):
    view = logits[:, 1:]
    return Identity.apply(view).sum() + view.square().sum()


def hooked(logits):
    logits.register_hook(lambda grad: grad.flip(0))
    return loss(logits)


def edited_then_given_to_a_function(logits):
    view = logits.view(-1, CLASSES)
    logits[:, 1:].mul_(2)
    logits.div_(3)
    return loss(Square.apply(logits)) + checkpoint(loss, view, use_reentrant=True)


def hooked_then_given_to_a_function(logits):
    logits.register_hook(lambda grad: grad.flip(0))
    return loss(Square.apply(logits))


def transposed_in_place(logits):
    logits.transpose_(0, 1)
    return logits.reshape(logits.shape[0], -1)[0].sum()


def gated(logits):
    gate, up = logits.chunk(2, dim=-1)
    return loss(functional.silu(gate) * up, LABELS.clamp(max=3))


IN_TILES = {
    "mean": loss,
    "sum": lambda x: loss(x.float().contiguous(), reduction="sum") / 7,
    "none": lambda x: (loss(x, reduction="none") * torch.arange(33, device=x.device)).sum(),
    "smoothed": lambda x: loss(x, LABELS.abs() % 9, label_smoothing=0.1, ignore_index=3),
    "shifted": lambda x: loss(x[..., :-1, :].contiguous(), LABELS[:, 1:]),
    "strided": lambda x: loss(x[1, ::2], LABELS[1, ::2]),
    "unpadded": lambda x: loss(x[..., :-2]),
    "capped": lambda x: loss(torch.tanh(x / 0.3) * 0.3),
    "normed": lambda x: loss(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)),
    "layer norm": lambda x: loss(1 - functional.layer_norm(x, (CLASSES,))),
    "gated": gated,
    "two losses": lambda x: loss(x) + loss(x[:, :1], LABELS[:, 7:8]),
}
WHOLE = {
    "class weights": lambda x: loss(x, weight=torch.arange(1.0, CLASSES + 1).to(x.device)),
    "soft labels": lambda x: functional.cross_entropy(x[0], x[1].softmax(-1)),
    "classes in the middle": lambda x: functional.cross_entropy(x.mT, LABELS.to(x.device)),
    "mean over rows": lambda x: loss(x - x.mean(1, keepdim=True)),
    "norm over rows": lambda x: loss(functional.layer_norm(x, x.shape[1:])),
    "different rows": lambda x: loss(x[:, 1:] * x[:, :-1], LABELS[:, 1:]),
    "broadcast rows": lambda x: loss(x * x[:, :1]),
    "another width": lambda x: x.view(-1, CLASSES // 2).square().mean(-1, keepdim=True).std(),
    "indexed": lambda x: x[LABELS > 4].sum() + x[None, 0, 1, 2].sum() + float(x[:1, :1, :1] > 0),
    "cast of another": lambda x: loss(x + torch.ones(CLASSES, device=x.device).type_as(x)),
    "a bias for each row": lambda x: functional.linear(
        x[0], x[1].detach(), x[2, :, :11].detach()
    ).sum(),
    "dropout": lambda x: loss(functional.dropout(x, 0.5)),
    "in place": lambda x: (functional.relu(x, inplace=True), loss(x))[1],
    "edited under a view": edited_under_a_view,
    "edited through a view": edited_through_a_view,
    "no grad": read_without_gradients_first,
    "hook": hooked,
    "function": lambda x: loss(Square.apply(x)),
    "function that returns it": returned_by_a_function_then_used,
    "function that edits it": lambda x: loss(Doubled.apply(x)),
    "function after an edit": edited_then_given_to_a_function,
    "function after a hook": hooked_then_given_to_a_function,
    "transposed in place": transposed_in_place,
    "checkpoint": lambda x: checkpoint(loss, x, use_reentrant=False) + x.max(),
    "reentrant checkpoint": lambda x: checkpoint(loss, x, use_reentrant=True),
}


def run(use, device, deferred):
    torch.manual_seed(0)
    head = nn.Linear(WIDTH, CLASSES).to(device)
    hidden = torch.randn(*ROWS, WIDTH, device=device, requires_grad=True)
    with LargestTensor() as seen:
        result = use(head(Deferred.of(hidden, TILE) if deferred else hidden))
        (result * 5).backward()
    return (result, hidden.grad, head.weight.grad, head.bias.grad), seen.rows[CLASSES]


@pytest.mark.parametrize("name", IN_TILES | WHOLE)
def test_a_use_of_logits_matches_torch(name, device):
    use = (IN_TILES | WHOLE)[name]
    (expected, _), (actual, rows) = (run(use, device, deferred) for deferred in (False, True))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert name in WHOLE or rows <= max(TILE, WIDTH)


def logits_pair():
    torch.manual_seed(0)
    head, hidden = nn.Linear(WIDTH, CLASSES), torch.randn(*ROWS, WIDTH, requires_grad=True)
    return head, hidden, head(hidden), head(Deferred.of(hidden, TILE))


@pytest.mark.parametrize(
    "read",
    [
        lambda x: torch.tensor(x.tolist()),
        lambda x: torch.from_numpy(x.detach().numpy()),
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: copy.deepcopy(x.data),
        lambda x: torch.cat([x, x])[:3],
    ],
)
def test_logits_keep_their_values_when_their_inputs_change(read):
    head, hidden, expected, logits = logits_pair()
    with torch.no_grad():
        head.weight.zero_()
        hidden.zero_()
    torch.testing.assert_close(read(logits.float()), expected)


@pytest.mark.parametrize("use", [lambda x: x, lambda x: x[:, 1:], lambda x: (x.div_(3), x)[1]])
def test_logits_from_a_reentrant_checkpoint_have_their_gradient(use):
    found = []
    for tiled in (lambda x: x, lambda x: Deferred.of(x, TILE)):
        head, hidden, *_ = logits_pair()
        logits = checkpoint(lambda f, g, x: use(f(g(x))), head, tiled, hidden, use_reentrant=True)
        (logits.square().mean() + hidden.mean()).backward()
        found.append((hidden.grad, head.weight.grad))
    torch.testing.assert_close(*found)


def added_to_its_input(x, given, head):
    x += made_whole(head(given.tanh())[..., :WIDTH])
    return x


def with_a_vector_that_is_updated(x, given, head):
    mean = torch.ones(WIDTH)
    logits = head(given - mean)
    mean += 1
    return loss(logits)


def edited_between_two_reads(x, given, head):
    before, view = given * 2, given[:, 1:]
    x.mul_(3)
    return head(before + given)[:, 1:] + head(view)


def edited_inside_the_module(x, given, head):
    given += head(given.tanh())[..., :WIDTH]
    return x


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize(
    "code",
    [
        added_to_its_input,
        with_a_vector_that_is_updated,
        edited_between_two_reads,
        edited_inside_the_module,
    ],
)
def test_an_edit_in_place_of_an_input_matches_torch(code, checkpointed):
    def computed(hidden, head, is_tiled):
        x = hidden * 2
        return code(x, Deferred.of(x, TILE) if is_tiled else x, head).sin()

    found = []
    for is_tiled in (False, True):
        head, hidden, *_ = logits_pair()
        call = partial(checkpoint, computed, use_reentrant=False) if checkpointed else computed
        (result := call(hidden, head, is_tiled)).sum().backward()
        found.append((result, hidden.grad, head.weight.grad, head.bias.grad))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_the_input_of_a_checkpoint_is_not_kept_twice():
    saved = []

    def computed(x):
        with saved_tensors_hooks(lambda t: saved.append(t.data_ptr()) or t, lambda t: t):
            given = Deferred.of(x, TILE)
        return given.whole().sin()

    x = torch.randn(*ROWS, WIDTH, requires_grad=True) * 2
    checkpoint(computed, x, use_reentrant=False).sum().backward()
    assert saved[-1] == x.data_ptr()


def test_a_function_that_would_miss_an_edit_is_refused():
    *_, logits = logits_pair()
    logits[..., 3].mul_(2)
    with pytest.raises(UnsupportedError, match="edited in place through a view"):
        loss(Square.apply(logits)).backward()


def test_a_compiled_loss_matches_torch():
    _, hidden, *both = logits_pair()
    losses = loss(both[0]), torch.compile(loss, backend="eager")(both[1])
    torch.testing.assert_close(*((each, torch.autograd.grad(each, hidden)) for each in losses))


def test_a_gradient_of_a_gradient_matches_torch():
    head, hidden, *both = logits_pair()
    found = []
    for logits in both:
        first = torch.autograd.grad(loss(logits), [hidden, head.weight], create_graph=True)
        penalty = sum(each.square().sum() for each in first)
        found.append(torch.autograd.grad(penalty, [hidden, head.weight]))
    torch.testing.assert_close(*found)


def test_with_every_label_ignored_the_gradient_is_zero_as_in_torch():
    head, _, _, logits = logits_pair()
    (result := loss(logits, torch.full(ROWS, -100))).backward()
    assert result.isnan()
    assert not head.weight.grad.any()


def test_the_gradient_of_logits_that_were_used_in_tiles_is_refused():
    *_, logits = logits_pair()
    result = loss(logits)
    for ask in (logits.retain_grad, lambda: torch.autograd.grad(result, logits, allow_unused=True)):
        with pytest.raises(UnsupportedError, match="tile_above='never'"):
            ask()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_sum_over_many_tiles_does_not_drift(dtype, device):
    weight = torch.zeros(2, 1, dtype=dtype, device=device, requires_grad=True)
    hidden = torch.ones(3000, 1, dtype=dtype, device=device)
    logits = functional.linear(Deferred.of(hidden, 5), weight)
    loss(logits.float(), torch.zeros(3000, dtype=torch.int64), reduction="sum").backward()
    assert torch.equal(weight.grad.cpu(), torch.tensor([[-1500.0], [1500.0]], dtype=dtype))


@pytest.mark.parametrize(("dtype", "most"), [(torch.bfloat16, 8), (torch.float16, 64)])
def test_a_sum_over_tiles_is_within_half_a_percent_of_one_in_fp32(dtype, most, device):
    torch.manual_seed(0)
    for tiles in (2, most, most + 1):
        weight = torch.randn(50, 16, device=device).div(8).to(dtype).requires_grad_()
        hidden = torch.randn(tiles * 5, 16, device=device).to(dtype)
        labels, exact = torch.randint(50, (tiles * 5,)), weight.detach().float().requires_grad_()
        loss(functional.linear(Deferred.of(hidden, 5), weight).float(), labels).backward()
        loss(functional.linear(hidden.float(), exact), labels).backward()
        assert (weight.grad - exact.grad).norm() < 0.005 * exact.grad.norm()
