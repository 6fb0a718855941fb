"""The optimizer that `prepare` returns."""

import math
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import torch

from fastoffload._engine.engine import Engine
from fastoffload._grads import scaled_pass
from fastoffload._optim import library
from fastoffload._optim import state as optimizer_state
from fastoffload._optim.clipping import Clipping
from fastoffload._optim.in_backward import UpdateInBackward
from fastoffload._optim.loss_scale import Hysteresis, LossScale, LossWatch
from fastoffload._optim.mixed import MEMBER, MixedOptimizer, member_of, members_of
from fastoffload._optim.rules import Group, rule_named, rule_of
from fastoffload._optim.update import Scales, Update
from fastoffload._planning.arrays import Array, holds_state_of
from fastoffload._planning.layout import Tier
from fastoffload._store.record import Record
from fastoffload._store.swap_mapping import WHOLE
from fastoffload.config import Config
from fastoffload.errors import ConfigError, EngineError, UnsupportedError

_LEAST_LOSS_SCALE = 2.0**-24
_EVERY_KIND_OF_SHAPE = (torch.Size(), torch.Size([1 << 31, 1 << 31]))


def _refuse_step(*_: object) -> NoReturn:
    raise UnsupportedError(
        "This optimizer was handed to fastoffload. Step the one that prepare() returned."
    )


def take_hooks(optimizer: torch.optim.Optimizer, original: torch.optim.Optimizer) -> None:
    for name in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"):
        hooks = getattr(original, name).items()
        getattr(optimizer, name).update((k, hook) for k, hook in hooks if hook is not _refuse_step)


def parameters_of(groups: Iterable[Group]) -> list[torch.Tensor]:
    return [param for group in groups for param in group["params"]]


class OffloadOptimizer(torch.optim.Optimizer):
    """Runs the torch optimizer that it was made from, on the engine. Made by `prepare`.

    The two share `param_groups`, which every step reads, so a scheduler may be built on either.
    """

    def __init__(self, original: torch.optim.Optimizer, engine: Engine, config: Config) -> None:
        super().__init__(original.param_groups, original.defaults)
        self.param_groups = self._shared_groups = original.param_groups
        self.step_was_skipped = False
        self._original = original
        self._maybe_released = engine
        self._moments = config.moments
        originals = list(dict.fromkeys([original, *members_of(original)]))
        for each in originals:
            take_hooks(self, each)

        parameters = engine.parameters
        self._state = optimizer_state.StateViews(parameters, self)
        self._update = Update(original, parameters, engine.gradients, self._state)
        self._clipping = Clipping(parameters, engine.gradients)
        self._early: UpdateInBackward | None = None
        if config.update_in_backward:
            engine.require_state()
            self._early = UpdateInBackward(
                parameters, self._update, self.param_groups, engine.gradients
            )
            parameters.sink = self._early
            parameters.check_gradient = self._early.check_gradient_unapplied
            engine.blocks.check_use = self._early.check_unused

        # Gradients pass through frozen weights too. An update in backward could not be skipped.
        has_fp16 = not self._early and any(r.dtype == torch.float16 for r in engine.store.records)
        self._loss_scale = LossScale(config.initial_loss_scale) if has_fp16 else None
        self._scale_rule: Hysteresis | None = None
        self._explaining: Callable[[], AbstractContextManager[None]] = nullcontext
        self._loss_is_scaled = False
        self._loss_watch = LossWatch()
        self._stepped: set[int] = set()  # The ids of the groups, since the loss scale last moved,
        self._has_overflowed = False  # and whether any of them overflowed.
        if original.state:
            self.load_state_dict(original.state_dict())
            original.state.clear()
        engine.on_release.append(self._state.close)
        for each in originals:
            each.state = self.state  # AdafactorSchedule reads it.
            engine.on_release.append(each.register_step_pre_hook(_refuse_step).remove)

    @property
    def _engine(self) -> Engine:
        if self._maybe_released.is_released:
            raise UnsupportedError(
                "This optimizer's model has been released or prepared again. Use the optimizer "
                "that prepare() returned last."
            )
        return self._maybe_released

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(original := vars(self).get("_original"), MixedOptimizer):
            original.add_param_group(param_group)
        else:
            super().add_param_group(param_group)

    def _get_lr(self, group: Group, state: dict[str, Any]) -> Any:
        """For an AdafactorSchedule that is built on this one."""
        return member_of(self._original, group)._get_lr(group, state)  # type: ignore[attr-defined]

    @property
    def loss_scale(self) -> float:
        """What `scale` multiplies by: 1 unless the model has fp16 weights."""
        return self._loss_scale.value if self._loss_scale else 1.0

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """The tensor to call `backward()` on. `.grad`, clipping and the step undo the scaling."""
        if not self._loss_scale:
            return loss
        self._loss_is_scaled = True
        value = self._loss_scale.value
        self._engine.gradients.expect(value)
        self._clipping.expect_backward()
        self._loss_watch.see(loss)
        if (scaled := loss.float() * value).requires_grad:
            scaled.register_hook(lambda _: scaled_pass.begin(value))
        return scaled

    def clip_grad_norm_(
        self, max_norm: float, *, parameters: Iterable[torch.Tensor] | None = None
    ) -> torch.Tensor:
        """As `torch.nn.utils.clip_grad_norm_`, by default over this optimizer's parameters.

        Returns the unscaled L2 norm before clipping. The step applies the factor, at no cost.
        """
        self._engine  # noqa: B018  It raises after a release.
        params = parameters_of(self.param_groups) if parameters is None else parameters
        norm = self._clipping.clip(params, max_norm, self._early)
        return torch.tensor(norm, dtype=torch.float32, device="cpu")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Start the update, which runs on. In fp16, a gradient that overflowed skips it."""
        return self._step(self.param_groups, closure)

    def _step(self, groups: Sequence[Group], closure: Callable[[], Any] | None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        engine = self._engine
        if self._original.param_groups is not self._shared_groups:  # A load replaces them.
            raise UnsupportedError(
                "A state dict was loaded into the optimizer that was handed to fastoffload, where "
                "it would be lost. Load it into the one that prepare() returned."
            )
        if isinstance(self._original, MixedOptimizer):
            self._original.check_groups()
        engine.gradients.settle()
        updated = self._early.end_step() if self._early else []
        due = [(group, self._due(group)) for group in groups]
        with self._explaining():  # The first step allocates the state, beside real activations.
            engine.before_step()
        for each in (self._original, *members_of(self._original)):
            each._opt_called = True  # type: ignore[attr-defined]  # Or its scheduler warns.
        stepping = set(map(id, groups))
        self.step_was_skipped = self._overflows([r for _, scales in due for r in scales], stepping)
        others = parameters_of(g for g in self.param_groups if id(g) not in stepping)
        waiting = set(filter(None, map(engine.parameters.records.get, map(id, others))))
        engine.gradients.end_step(self.loss_scale, waiting)
        if not self.step_was_skipped:
            engine.gradients.wait()
            self._update.start(due, updated)
        return loss

    def _due(self, group: Group) -> Scales:
        """The group's parameters that have a gradient. The others get no decay either."""
        engine, known = self._engine, self._engine.parameters.records
        for param in group["params"]:
            if id(param) not in known and param.grad is not None:
                raise UnsupportedError(
                    f"A parameter of shape {list(param.shape)} joined the optimizer, but was no "
                    "part of the model when that was prepared. Prepare the model again with it."
                )
        scales = engine.gradients.scales([known[id(p)] for p in group["params"] if id(p) in known])
        self._grow_for(group, scales)
        return scales

    def _grow_for(self, group: Group, records: Collection[Record]) -> None:
        """Give them the state that the group's present settings need."""
        rule = rule_of(self._original, group)
        wanted = {rule.name(group, self._moments, shape) for shape in _EVERY_KIND_OF_SHAPE}
        held = {record.spec.rule for record in records}
        if moved := [r for r in records if r.spec.rule and rule_named(r.spec.rule) is not rule]:
            raise UnsupportedError(
                f"{moved[0].name} has the state of {moved[0].spec.rule}, and is now in a group of "
                f"{rule.family}. Prepare the model again with the new optimizers."
            )
        short = {rule for rule in held if not any(holds_state_of(rule, each) for each in wanted)}
        if short:
            self._engine.growth.train([record for record in records if record.spec.rule in short])

    def _grow_for_saved(self, groups: Sequence[Any], saved_groups: Iterable[Group]) -> None:
        """Before a load, since saved settings may need state that the present ones do not."""
        known = self._engine.parameters.records
        for group, saved in zip(groups, saved_groups, strict=True):
            before, records = dict(group), (known.get(id(param)) for param in group["params"])
            if member_of(self._original, saved) is not member_of(self._original, group):
                raise ConfigError(
                    f"A group of optimizer {group[MEMBER]} was saved from optimizer "
                    f"{saved[MEMBER]}. Mix the same optimizers, in the same order."
                )
            try:
                group.update({key: saved[key] for key in group.keys() & saved.keys() - {"params"}})
                if not rule_of(self._original, group).settings:
                    library.rehearse(member_of(self._original, group), group, 2)
                self._grow_for(group, [each for each in records if each and each.spec.rule])
            finally:
                group.update(before)

    def _overflows(self, records: Collection[Record], groups: set[int]) -> bool:
        """Also moves the loss scale: once, if the groups are stepped in several calls."""
        if not (self._loss_scale and records):
            return False
        if not self._loss_is_scaled and self._engine.gradients.unscale == 1:
            warnings.warn(
                "fastoffload: small fp16 gradients are being lost, unless a GradScaler of your own "
                "scales the loss. Call optimizer.scale(loss).backward().",
                stacklevel=2,
            )
        overflow = not math.isfinite(self._engine.gradients.sum_squares(records))
        if not self._stepped.isdisjoint(groups):
            self._stepped, self._has_overflowed = set(), False
        is_news = not self._stepped or (overflow and not self._has_overflowed)
        self._stepped |= groups
        self._has_overflowed |= overflow
        if not is_news:
            return overflow
        self._loss_watch.end_step(overflow, self._engine.store.ranks.gather)
        if overflow and self._loss_scale.value <= _LEAST_LOSS_SCALE:
            raise EngineError(
                f"fp16 gradients still overflow at a loss scale of {self.loss_scale:g}, so no step "
                "can be applied: the forward pass or the loss is not finite. Train in bf16 or "
                "fp32, or lower the learning rate."
            )
        if self._scale_rule:
            self._scale_rule.record(self._loss_scale, overflow=overflow)
        else:
            self._loss_scale.record(overflow=overflow)
        return overflow

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._zero_grad(self.param_groups, set_to_none)

    def _zero_grad(self, groups: Sequence[Group], set_to_none: bool) -> None:
        parameters = self._engine.parameters
        if set_to_none:
            parameters.zero_grad_of(parameters_of(groups))
            return
        for grad in (param.grad for param in parameters_of(groups)):
            if grad is not None:
                grad.zero_()

    def synchronize(self) -> None:
        """Wait for the update in flight. Only timing needs this: every read waits by itself."""
        self._engine.store.pipeline.wait()

    def _known(self, param: torch.Tensor) -> Record:
        record = self._engine.parameters.records.get(id(param))
        if record is None:
            raise ConfigError(
                f"The tensor of shape {list(param.shape)} is not a parameter of this optimizer's "
                "model. Pass one from model.parameters()."
            )
        return record

    def master_weight(self, param: torch.Tensor) -> torch.Tensor:
        """A copy, on the CPU, of the fp32 weight that the optimizer updates for `param`."""
        record, store = self._known(param), self._engine.store
        store.integrity.check(record, Array.LOW)
        return store.read_master(record, WHOLE, "cpu").view(record.shape)

    def gradient(self, param: torch.Tensor) -> torch.Tensor | None:
        """An fp32 copy, on the CPU, of the gradient that the next step would apply to `param`.

        With several ranks, every rank must call it: it waits for their backward passes.
        """
        record, gradients = self._known(param), self._engine.gradients
        gradients.settle()
        if not gradients.exists(record):
            return None
        return gradients.read(record, WHOLE, "cpu").view(record.shape)

    def stats(self) -> dict[str, int]:
        """The bytes that the engine holds in each tier, and those it has moved so far.

        They are this rank's. Weights that a machine's ranks share count on the GPU that has them,
        or else on the first rank.
        """
        store = self._engine.store
        plan, transport = store.plan, store.transport
        tiers = {"gpu_bytes": Tier.DEVICE, "host_bytes": Tier.HOST, "swap_bytes": Tier.SWAP}
        moved = ("h2d_bytes", "d2h_bytes", "swap_read_bytes", "swap_write_bytes", "d2d_bytes")
        return {
            **{key: plan.total_nbytes(tier) for key, tier in tiers.items()},
            "lent_bytes": plan.stored_nbytes(Tier.DEVICE, Array.WEIGHT) if transport else 0,
            **dict(zip(moved, store.pipeline.traffic(), strict=True)),
            "reduced_bytes": transport.sent_nbytes if transport else 0,
        }

    def stalls(self) -> dict[str, float]:
        """The seconds that this rank's training has waited so far, by cause."""
        return dict(self._engine.store.pipeline.stalls.seconds)

    def state_dict(self) -> dict[str, Any]:
        """In torch's layout. As there, the tensors are views that change with the next step."""
        return super().state_dict() | self._header()

    def _header(self) -> dict[str, Any]:
        return optimizer_state.header(self._loss_scale)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes its own or a stock optimizer's, on every rank. Load the model's weights first."""
        self._load(self.param_groups, state_dict)

    def _load(self, groups: Sequence[dict[str, Any]], state_dict: dict[str, Any]) -> None:
        engine = self._engine
        matched = self._state.match(groups, state_dict)
        engine.require_state(matched)
        self._grow_for_saved(groups, state_dict["param_groups"])
        self._state.load(matched, groups)
        for group, saved in zip(groups, state_dict["param_groups"], strict=True):
            group.update({key: value for key, value in saved.items() if key != "params"})
        if self._loss_scale:
            self._loss_scale = optimizer_state.saved_loss_scale(state_dict) or self._loss_scale

    def __getstate__(self) -> NoReturn:
        raise UnsupportedError("An OffloadOptimizer cannot be copied or pickled. Use state_dict().")
