"""The optimizer that `prepare` returns."""

import math
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import Any, NoReturn

import torch

from fastoffload._engine.engine import Engine
from fastoffload._grads import scaled_pass
from fastoffload._optim import state as optimizer_state
from fastoffload._optim.clipping import Clipping
from fastoffload._optim.in_backward import UpdateInBackward
from fastoffload._optim.loss_scale import Hysteresis, LossScale, LossWatch
from fastoffload._optim.rules import Group, rule_of
from fastoffload._optim.update import Scales, Update
from fastoffload._planning.arrays import Array, holds_state_of
from fastoffload._planning.layout import Tier
from fastoffload._store.record import Record
from fastoffload._store.swap_mapping import WHOLE
from fastoffload.config import Config
from fastoffload.errors import ConfigError, EngineError, UnsupportedError

_LEAST_LOSS_SCALE = 2.0**-24


def _refuse_step(*_: object) -> NoReturn:
    raise UnsupportedError(
        "This optimizer was handed to fastoffload. Step the one that prepare() returned."
    )


class OffloadOptimizer(torch.optim.Optimizer):
    """Runs the torch optimizer that it was made from, on the engine. Made by `prepare`.

    The two share `param_groups`, which every step reads, so a scheduler may be built on either.
    """

    def __init__(self, original: torch.optim.Optimizer, engine: Engine, config: Config) -> None:
        super().__init__(original.param_groups, original.defaults)
        self.param_groups = original.param_groups
        self.step_was_skipped = False
        self._original = original
        self._maybe_released = engine
        self._moments = config.moments
        self._optimizer_step_pre_hooks.update(original._optimizer_step_pre_hooks)
        self._optimizer_step_post_hooks.update(original._optimizer_step_post_hooks)

        parameters = engine.parameters
        self._state = optimizer_state.StateViews(parameters, self)
        self._update = Update(rule_of(original), parameters, self._state)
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
        self._loss_is_scaled = False
        self._loss_watch = LossWatch()
        if original.state:
            self.load_state_dict(original.state_dict())
            original.state.clear()
        engine.on_release += [
            self._state.close,
            original.register_step_pre_hook(_refuse_step).remove,
        ]

    @property
    def _engine(self) -> Engine:
        if self._maybe_released.is_released:
            raise UnsupportedError(
                "This optimizer's model has been released or prepared again. Use the optimizer "
                "that prepare() returned last."
            )
        return self._maybe_released

    def _parameters(self) -> list[torch.Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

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
        params = self._parameters() if parameters is None else parameters
        norm = self._clipping.clip(params, max_norm, self._early)
        return torch.tensor(norm, dtype=torch.float32, device="cpu")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Start the update, which runs on. In fp16, a gradient that overflowed skips it."""
        with torch.enable_grad():
            loss = closure() if closure else None
        engine = self._engine
        engine.gradients.settle()
        updated = self._early.end_step() if self._early else []
        due = [(group, self._due(group)) for group in self.param_groups]
        engine.before_step()
        self._original._opt_called = True  # type: ignore[attr-defined]  # Or its scheduler warns.
        self.step_was_skipped = self._overflows([r for _, scales in due for r in scales])
        engine.gradients.end_step(self.loss_scale)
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
        wanted = {self._update.rule.name(group, self._moments, count) for count in (0, 1 << 62)}
        held = {record.spec.rule for record in records}
        short = {rule for rule in held if not any(holds_state_of(rule, each) for each in wanted)}
        if short:
            self._engine.growth.train([record for record in records if record.spec.rule in short])

    def _grow_for_saved(self, saved_groups: Iterable[Group]) -> None:
        """Before a load, since saved settings may need state that the present ones do not."""
        known = self._engine.parameters.records
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            before, records = dict(group), (known.get(id(param)) for param in group["params"])
            try:
                group.update({key: saved[key] for key in group.keys() & saved.keys() - {"params"}})
                self._grow_for(group, [each for each in records if each and each.spec.rule])
            finally:
                group.update(before)

    def _overflows(self, records: Collection[Record]) -> bool:
        """Also moves the loss scale."""
        if not (self._loss_scale and records):
            return False
        if not self._loss_is_scaled and self._engine.gradients.unscale == 1:
            warnings.warn(
                "fastoffload: small fp16 gradients are being lost, unless a GradScaler of your own "
                "scales the loss. Call optimizer.scale(loss).backward().",
                stacklevel=2,
            )
        overflow = not math.isfinite(self._engine.gradients.sum_squares(records))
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
        parameters = self._engine.parameters
        if set_to_none:
            parameters.zero_grad_of(self._parameters())
            return
        for grad in (param.grad for param in self._parameters()):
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

        They are this rank's. Weights that a machine's ranks share count on the first of them.
        """
        tiers = {"gpu_bytes": Tier.DEVICE, "host_bytes": Tier.HOST, "swap_bytes": Tier.SWAP}
        moved = ("h2d_bytes", "d2h_bytes", "swap_read_bytes", "swap_write_bytes")
        held = {key: self._engine.store.plan.total_nbytes(tier) for key, tier in tiers.items()}
        sent = {
            "reduced_bytes": self._engine.store.transport.sent_nbytes
            if self._engine.store.transport
            else 0
        }
        return held | dict(zip(moved, self._engine.store.pipeline.traffic(), strict=True)) | sent

    def stalls(self) -> dict[str, float]:
        """The seconds that this rank's training has waited so far, by cause."""
        return dict(self._engine.store.pipeline.stalls.seconds)

    def state_dict(self) -> dict[str, Any]:
        """In torch's layout. As there, the tensors are views that change with the next step."""
        return super().state_dict() | optimizer_state.header(self._loss_scale)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes its own or a stock optimizer's, on every rank. Load the model's weights first."""
        engine = self._engine
        matched = self._state.match(self.param_groups, state_dict)
        engine.require_state(matched)
        self._grow_for_saved(state_dict["param_groups"])
        self._state.load(matched, self._update.rule)
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update({key: value for key, value in saved.items() if key != "params"})
        if self._loss_scale:
            self._loss_scale = optimizer_state.saved_loss_scale(state_dict) or self._loss_scale

    def __getstate__(self) -> NoReturn:
        raise UnsupportedError("An OffloadOptimizer cannot be copied or pickled. Use state_dict().")
