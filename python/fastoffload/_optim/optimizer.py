"""The optimizer that `prepare` returns."""

import math
import warnings
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, NoReturn

import torch

from fastoffload._engine.engine import Engine
from fastoffload._optim import in_backward
from fastoffload._optim import state as optimizer_state
from fastoffload._optim.loss_scale import Hysteresis, LossScale, LossWatch
from fastoffload._optim.rules import adam_step, check_group
from fastoffload._params.guard import link_of
from fastoffload._planning.layout import Array, Tier
from fastoffload._store import masters
from fastoffload._store.pipeline import AdamStep
from fastoffload._store.record import Record
from fastoffload.errors import ConfigError, EngineError, UnsupportedError

_LEAST_LOSS_SCALE = 2.0**-24


def _refuse_step(*_: object) -> NoReturn:
    raise UnsupportedError(
        "This optimizer was handed to fastoffload. Step the one that prepare() returned."
    )


class OffloadOptimizer(torch.optim.Optimizer):
    """Runs the Adam or AdamW that it was made from, on the engine. Made by `prepare`.

    The two share `param_groups`, which every step reads, so a scheduler may be built on either.
    """

    def __init__(self, adam: torch.optim.Optimizer, engine: Engine, initial_scale: float) -> None:
        super().__init__(adam.param_groups, adam.defaults)
        self.param_groups = adam.param_groups
        self.step_was_skipped = False
        self._adam = adam
        self._maybe_released = engine
        self._views = optimizer_state.StateViews(engine)
        self._optimizer_step_pre_hooks.update(adam._optimizer_step_pre_hooks)
        self._optimizer_step_post_hooks.update(adam._optimizer_step_post_hooks)
        has_fp16 = any(e.dtype == torch.float16 and e.is_trained for e in engine.records)
        self._loss_scale = LossScale(initial_scale) if has_fp16 else None
        self._scale_rule: Hysteresis | None = None
        self._loss_is_scaled = False
        self._loss_watch = LossWatch()
        self._groups: dict[torch.Tensor, dict[str, Any]] = {}  # During an update in backward.
        self._early_rules: list[AdamStep] = []  # Those of the groups when it began.
        if adam.state:
            self.load_state_dict(adam.state_dict())
            adam.state.clear()
        # An old Trainer may keep this object alive, and must not keep the homes with it.
        engine.on_release += [self.state.clear, adam.register_step_pre_hook(_refuse_step).remove]

    @property
    def _engine(self) -> Engine:
        if not self._maybe_released.records:
            raise UnsupportedError(
                "This optimizer's model has been released or prepared again. Use the optimizer "
                "that prepare() returned last."
            )
        return self._maybe_released

    def _record(self, param: torch.Tensor) -> Record | None:
        link = link_of(param)
        return link.record if link and link.engine is self._engine else None

    def _records(self, params: Iterable[torch.Tensor] | None = None) -> list[Record]:
        if params is None:
            params = (param for group in self.param_groups for param in group["params"])
        return [record for param in params if (record := self._record(param))]

    @property
    def loss_scale(self) -> float:
        """What `scale` multiplies by: 1 unless fp16 weights are trained."""
        return self._loss_scale.value if self._loss_scale else 1.0

    @property
    def _unscale(self) -> float:
        return 1 / self.loss_scale if self._loss_is_scaled else 1.0

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """The tensor to call `backward()` on. Clipping and the step undo the scaling."""
        if not self._loss_scale:
            return loss
        self._loss_is_scaled = True
        self._loss_watch.see(loss)
        return loss.float() * self._loss_scale.value

    def clip_grad_norm_(
        self, max_norm: float, *, parameters: Iterable[torch.Tensor] | None = None
    ) -> torch.Tensor:
        """As `torch.nn.utils.clip_grad_norm_`, by default over this optimizer's parameters.

        Returns the unscaled L2 norm before clipping. The step applies the factor, at no cost.
        """
        records = list(dict.fromkeys(self._records(parameters)))
        norm = math.sqrt(self._engine.gradients.sum_squares(records)) * self._unscale
        if early := self._engine.early:
            if max_norm != math.inf:
                raise in_backward.refusal(f"the update came before clipping at {max_norm:g}")
            norm = math.hypot(norm, early.norm(records))
        factor = max_norm / (norm + 1e-6)
        if not factor >= 1 and max_norm != math.inf:  # A NaN spreads, as it does in torch.
            self._engine.gradients.scale(records, factor)
        return torch.tensor(norm, dtype=torch.float32, device="cpu")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Start the update; its CPU part runs on. In fp16, a gradient that overflowed skips it."""
        with torch.enable_grad():
            loss = closure() if closure else None
        self._engine.gradients.settle()
        if early := self._engine.early:
            was_applied = bool(early.norms)
            early.end_step()
            if was_applied and self._rules() != self._early_rules:
                raise in_backward.refusal("a rate or a group changed between backward and step()")
        if self._engine.weights.timeline:
            self._engine.weights.timeline.end_step()
        if self._engine.activation_budget:
            self._engine.activation_budget.before_step()
        due = {record: group for group in self.param_groups for record in self._due(group)}
        self._adam._opt_called = True  # type: ignore[attr-defined]  # Or its scheduler warns.
        unscale = self._unscale
        self.step_was_skipped = self._overflows(due)
        if self.step_was_skipped:
            return loss

        steps: dict[Record, AdamStep | None] = dict.fromkeys(due)
        counters = []
        for record in (record for record in due if record.has_state):
            grad_scale = self._engine.gradients.factor(record) * unscale
            steps[record], counter = self._plan(record, due[record], grad_scale)
            counters.append(counter)
        self._engine.update(steps, counters)
        return loss

    def _plan(
        self, record: Record, group: dict[str, Any], grad_scale: float
    ) -> tuple[AdamStep, torch.Tensor]:
        """Its next step, and the counter of its steps."""
        state, decoupled = self.state[record.param], isinstance(self._adam, torch.optim.AdamW)
        self._views.adopt(record, state)
        return adam_step(group, int(state["step"]) + 1, grad_scale, decoupled), state["step"]

    def _rules(self) -> list[AdamStep]:
        return [adam_step(group, 1, 1.0, decoupled=False) for group in self.param_groups]

    def _plan_early(self, record: Record) -> tuple[AdamStep, torch.Tensor] | None:
        if not (self._engine.early and self._engine.early.norms):
            self._groups = {p: group for group in self.param_groups for p in group["params"]}
            self._early_rules = self._rules()
        if (group := self._groups.get(record.param)) is None:
            return None
        check_group(group)
        return self._plan(record, group, 1.0)

    def _overflows(self, records: Collection[Record]) -> bool:
        """Also moves the loss scale."""
        if not (self._loss_scale and records):
            return False
        if not self._loss_is_scaled:
            warnings.warn(
                "fastoffload: small fp16 gradients are being lost, because the loss is not scaled. "
                "Call optimizer.scale(loss).backward().",
                stacklevel=2,
            )
        overflow = not math.isfinite(self._engine.gradients.sum_squares(records))
        self._loss_watch.end_step(overflow, self._engine.ranks.gather)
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

    def _due(self, group: dict[str, Any]) -> list[Record]:
        """The group's parameters that have a gradient. The others get no decay either."""
        check_group(group)
        due = []
        for param in group["params"]:
            record = self._record(param)
            if not (self._engine.gradients.exists(record) if record else param.grad is not None):
                continue
            if record is None or not record.is_trained:
                name = record.name if record else f"A parameter of shape {list(param.shape)}"
                raise UnsupportedError(
                    f"{name} joined the optimizer after the model was prepared, so it has no room "
                    "for its state. Prepare the model again with all parameters in the optimizer."
                )
            due.append(record)
        return due

    def zero_grad(self, set_to_none: bool = True) -> None:
        for record in self._records():
            if set_to_none:
                record.param.grad = None
            elif record.param.grad is not None:
                record.param.grad.zero_()

    def synchronize(self) -> None:
        """Wait for the update in flight. Only timing needs this: every read waits by itself."""
        self._engine.pipeline.wait()

    def _known(self, param: torch.Tensor) -> Record:
        record = self._record(param)
        if record is None:
            raise ConfigError(
                f"The tensor of shape {list(param.shape)} is not a parameter of this optimizer's "
                "model. Pass one from model.parameters()."
            )
        return record

    def _from_owner(self, record: Record, read: Callable[[], torch.Tensor]) -> torch.Tensor:
        if self._engine.writes(record):
            values = read()
        else:
            values = torch.empty(record.shape, dtype=torch.float32, device="cpu")
        self._engine.ranks.broadcast(values, record.owner)
        return values

    def master_weight(self, param: torch.Tensor) -> torch.Tensor:
        """A copy, on the CPU, of the fp32 weight that Adam updates for `param`.

        With several ranks, every rank must call it.
        """
        record, engine = self._known(param), self._engine

        def read() -> torch.Tensor:
            engine.check_whole(record, Array.LOW)
            weight = engine.read(record, Array.WEIGHT)
            return masters.join(
                weight, None if record.low is None else engine.edits.low_half(record)
            )

        return self._from_owner(record, read)

    def gradient(self, param: torch.Tensor) -> torch.Tensor | None:
        """An fp32 copy, on the CPU, of the gradient that the next step would apply to `param`.

        It is averaged over the ranks, unscaled, and clipped as far as clipping has been asked for.
        With several ranks, every rank must call it.
        """
        record, gradients = self._known(param), self._engine.gradients
        gradients.settle()
        if not gradients.exists(record):
            return None
        factor = gradients.factor(record) * self._unscale
        # Not read(), which would round the clipping in.
        claim = partial(self._engine.pipeline.claim, only_to_read=True)
        return self._from_owner(
            record,
            lambda: claim(record, Array.GRAD).to("cpu", torch.float32, copy=True).mul_(factor),
        )

    def stats(self) -> dict[str, int]:
        """The bytes that the engine holds in each tier, and those it has moved so far.

        They are this rank's. Weights that a machine's ranks share count on the first of them.
        """
        tiers = {"gpu_bytes": Tier.DEVICE, "host_bytes": Tier.HOST, "swap_bytes": Tier.SWAP}
        moved = ("h2d_bytes", "d2h_bytes", "swap_read_bytes", "swap_write_bytes")
        held = {key: self._engine.plan.total_nbytes(tier) for key, tier in tiers.items()}
        sent = {
            "reduced_bytes": self._engine.transport.sent_nbytes if self._engine.transport else 0
        }
        return held | dict(zip(moved, self._engine.pipeline.traffic(), strict=True)) | sent

    def stalls(self) -> dict[str, float]:
        """The seconds that this rank's training has waited so far, by cause."""
        return dict(self._engine.pipeline.stalls.seconds)

    def state_dict(self) -> dict[str, Any]:
        """AdamW's layout. As there, the tensors are views that change with the next step."""
        if self._engine.ranks.size > 1:
            raise UnsupportedError(
                f"state_dict() would hold one part in {self._engine.ranks.size} of the optimizer's "
                "state, since each rank has its own. Call fastoffload.save_checkpoint() on every "
                "rank."
            )
        return super().state_dict() | optimizer_state.header(self._loss_scale)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes its own or a stock Adam's. Load the model's weights first."""
        matched = optimizer_state.match(self.param_groups, state_dict)
        self._engine.require_state()
        with self._engine.loading_state():
            self.state.clear()
            for record, state in matched.items():
                self._views.adopt(record, state)
                self.state[record.param] = state
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update({key: value for key, value in saved.items() if key != "params"})
        if self._loss_scale:
            self._loss_scale = optimizer_state.saved_loss_scale(state_dict) or self._loss_scale

    def __getstate__(self) -> NoReturn:
        raise UnsupportedError("An OffloadOptimizer cannot be copied or pickled. Use state_dict().")
