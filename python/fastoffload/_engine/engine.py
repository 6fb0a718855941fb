"""One prepared model: its weights and gradients in motion, and their place in autograd."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch._C import DisableTorchFunctionSubclass

from fastoffload._budget.activation_budget import ActivationBudget
from fastoffload._compute import grad_leaves, microbatch_threads, scope
from fastoffload._compute.blocks import Weights
from fastoffload._compute.device_weight import stand_in
from fastoffload._compute.microbatch_schedule import Group
from fastoffload._engine.timeline import Timeline
from fastoffload._grads.gradients import Gradients
from fastoffload._optim.in_backward import Planner, UpdateInBackward
from fastoffload._planning.layout import STATE, Array, Plan
from fastoffload._planning.planner import block_sizes
from fastoffload._ranks.transport import Transport
from fastoffload._ranks.world import Ranks
from fastoffload._store.allocate import Allocator
from fastoffload._store.move import private_copies, relocate
from fastoffload._store.pipeline import AdamStep, Pipeline
from fastoffload._store.publish import Publisher
from fastoffload._store.record import Record
from fastoffload._store.weight_edits import Edits
from fastoffload._system.signals import uninterrupted
from fastoffload.errors import EngineError, UnsupportedError


class Engine:
    def __init__(
        self,
        records: Sequence[Record],
        plan: Plan,
        allocator: Allocator,
        pipeline: Pipeline,
        ranks: Ranks,
    ) -> None:
        self.records = records
        self.plan = plan
        self.pipeline = pipeline
        self.device = pipeline.device
        self.allocator = allocator
        self.ranks = ranks
        self.transport = Transport(self.device, next(ranks.serials)) if ranks.size > 1 else None
        self.weights = Weights(records, pipeline, plan)
        self.gradients = Gradients(records, pipeline, plan.grad_queue_nbytes, ranks, self.transport)
        self.edits = Edits(pipeline)
        self.activation_budget: ActivationBudget | None = None
        self.early: UpdateInBackward | None = None
        largest_block = max(block_sizes(plan.tensors, Array.WEIGHT).values())
        self._sharing = self.transport and Publisher(pipeline, ranks, self.transport, largest_block)
        self.gradient_count = 0  # That have been handed in, ever.
        self.on_release: list[Callable[[], object]] = []
        self.sinks = grad_leaves.Sinks(self.device, self)
        self._bundles = grad_leaves.bundles(records)
        self._first_to_arrive: Record | None = None  # Of this step's gradients.
        self._half_loaded: set[tuple[Record, Array]] = set()
        self._under_way: list[str] = []  # What is changing the model.

    @property
    def is_training(self) -> bool:
        return any(record.is_trained for record in self.records)

    def sink(self, record: Record) -> torch.Tensor:
        return self.sinks.of(record)

    def record_timeline(self, path: Path) -> None:
        source, stalls = self.pipeline.span_source(), self.pipeline.stalls
        self.weights.timeline = Timeline(path, self.records, source, stalls, self.ranks.rank)
        self.on_release.append(weakref.finalize(self, self.weights.timeline.finish))

    def update_in_backward(self, planner: Planner) -> None:
        self.require_state()
        self.early = UpdateInBackward(self, planner)
        self.weights.before_refetch = self.early.check_unused

    def run_group(self, steps: Sequence[Callable[[], Any]], model: torch.nn.Module) -> list[Any]:
        """Call each of `steps`, a micro-batch's forward and backward, block by block."""
        if len(steps) == 1:
            return [steps[0]()]
        self.weights.group = Group(self.records, self._deliver_sums, self.gradients.as_one_pass)
        try:
            return self.weights.group.run(steps, model, self.device)
        finally:
            self.weights.group = None

    def for_compute(self, record: Record) -> torch.Tensor:
        """What stands for the parameter in forward and backward."""
        if self._half_loaded:
            self.check_whole(record, Array.WEIGHT)
        if self.early:
            self.early.check_unused(record)
        weights = self.weights
        at_hand = weights.at_hand  # Once, since threads may share a model that is all resident.
        if weights.here != (record.block, scope.backward_id()) or record not in at_hand:
            weights.reach(record.block)
            if self.activation_budget and self.activation_budget.watching:
                self.activation_budget.visit(record)
            at_hand = weights.take_up(record.block)
        with DisableTorchFunctionSubclass():
            tracked = torch.is_grad_enabled() and record.param.requires_grad
            weight = self._tracked(record, at_hand) if tracked else at_hand[record].detach()
        made = stand_in(record.param, weight, partial(weights.assume_edited, record))
        if self.early:
            made.may_change_in_backward = True
        return made

    def _tracked(self, record: Record, at_hand: Mapping[Record, torch.Tensor]) -> torch.Tensor:
        """A call into autograd costs more than a kernel launch, so neighbours share one.

        Each read still has an output of its own, so the sums do not depend on who shares.
        """
        grafted = self.weights.grafted
        if (weight := grafted.get(record)) is None:
            bundle = [record] if record in grafted else self._bundles[record]
            bundle = [each for each in bundle if each.param.requires_grad]
            made = self.sinks.graft(bundle, at_hand)
            grafted.update(zip(bundle, made, strict=True))
            weight = made[bundle.index(record)]
        grafted[record] = None
        return weight

    def take_gradient(
        self, record: Record, grad: torch.Tensor, *, assigned: bool = False, gather: bool = False
    ) -> None:
        self.gradient_count += 1
        if self.early and record.is_trained:
            self.early.take(record, grad)
            return
        if not self._first_to_arrive:
            self._first_to_arrive = record
            self.pipeline.read_ahead(self.weights.forward_order())
        self.gradients.add(record, grad, assigned=assigned, gather=gather)

    def take_from_sink(self, index: int, grad: torch.Tensor, is_last: bool) -> None:
        record = self.records[index]
        self.weights.reach(record.block)
        grad = grad_leaves.run_hooks_before(record, grad)
        if (group := self.weights.group) and microbatch_threads.current():
            group.add(record, grad)
            return
        self.take_gradient(record, grad, gather=True)
        if is_last:
            self.gradients.send_gathered()
        grad_leaves.run_hooks_after(record)

    def take_from_parameter(self, index: int, grad: torch.Tensor) -> None:
        self.take_gradient(self.records[index], grad)

    def _deliver_sums(self, sums: Iterable[tuple[Record, torch.Tensor]]) -> None:
        for record, grad in sums:
            self.take_gradient(record, grad, gather=True)
            grad_leaves.run_hooks_after(record)
        self.gradients.send_gathered()

    def require_state(self) -> None:
        """Give the moments their homes now, if those were waiting for the first step."""
        if self.activation_budget:
            self.activation_budget.require_state()

    def replan(self, plan: Plan) -> None:
        """Move what `plan` has elsewhere. Other ranks are not concerned."""
        self.weights.forget_all()
        self.gradients.flush()
        self.pipeline.wait()
        self._empty_cache()
        try:
            relocate(self.records, plan, self.allocator, self.pipeline, self.gradients.exists)
            self.plan = plan
        finally:
            self.weights.follow(self.plan)
            self._empty_cache()

    def _empty_cache(self) -> None:
        """A home cut from a cached segment would pin all of it."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # Queued kernels may still read a freed slot.
            torch.cuda.empty_cache()

    def _changing(self, purpose: str, records: Sequence[Record]) -> AbstractContextManager[None]:
        return self._sharing.change(purpose, records) if self._sharing else nullcontext()

    def update(
        self, steps: Mapping[Record, AdamStep | None], counters: Iterable[torch.Tensor]
    ) -> None:
        """Start the update. Whatever needs a weight waits for that weight.

        None stands for the step of a tensor that another rank owns. `counters` each gain 1.
        """
        for half_loaded in self._half_loaded:
            self.check_whole(*half_loaded)
        self.gradients.flush()
        self.weights.forget_all()
        self.edits.before_update()
        order = [record for record in self.weights.forward_order() if record in steps]
        mine = {record: step for record in order if (step := steps[record])}
        indivisible = partial(self.pipeline.indivisible, "an optimizer step")
        with uninterrupted(), self._amid("an update"), ExitStack() as begun:
            # Until the ranks have met, a failure harms nothing. After it, the pipeline must fail
            # before they are told that the weights are written.
            with self._changing("taking a step", order), indivisible():
                begun.enter_context(indivisible())
                self.pipeline.update(mine)
            for counter in counters:
                counter.add_(1)
            self._first_to_arrive = None
            self.weights.follow_update()
            with DisableTorchFunctionSubclass():  # So that autograd notices a graph from before.
                changed = [tensor for record in order for tensor in (record.param, record.weight)]
                torch.autograd.graph.increment_version(changed)
        self.weights.fetch_ahead()

    @contextmanager
    def _amid(self, what: str) -> Iterator[None]:
        self._under_way.append(what)
        try:
            yield
        finally:
            self._under_way.remove(what)

    @contextmanager
    def loading(self, records: Sequence[Record], *arrays: Array) -> Iterator[None]:
        """If this block raises, these arrays are refused until another one has filled them."""
        loaded = {(record, array) for record in records for array in arrays}
        try:
            self._half_loaded -= loaded
            with self._amid("a load"):
                yield
        except BaseException:
            self._half_loaded |= loaded
            raise

    def loading_state(self) -> AbstractContextManager[None]:
        return self.loading([record for record in self.records if record.is_trained], *STATE)

    def check_whole(self, record: Record, array: Array) -> None:
        if self.early:
            self.early.check_finished()
        if (record, array) in self._half_loaded:
            what = "weight" if array is Array.WEIGHT else "optimizer state"
            raise EngineError(
                f"A checkpoint failed to load part way: the {what} of {record.name} may be half "
                "old and half new. Call fastoffload.load_checkpoint(), or resume, again."
            )

    def check_savable(self, record: Record, array: Array) -> None:
        """A signal handler, a hook or another thread may ask for a save at any moment."""
        self.check_whole(record, array)
        early = ["an update in backward"] if self.early and self.early.is_open else []
        if changes := early + self._under_way:
            raise UnsupportedError(
                f"A save began in the middle of {changes[0]}, so it would hold no whole step. Let "
                "a signal handler or a hook only set a flag, and save after optimizer.step()."
            )

    def settle(self, record: Record, array: Array) -> None:
        """Bring home what is elsewhere of an array. The caller then waits for it."""
        if array is Array.WEIGHT:
            self.weights.flush(record)
        elif array is Array.GRAD:
            self.gradients.apply_factor(record)
        elif array is Array.LOW:
            self.edits.settle(record)

    def read(self, record: Record, array: Array, *, may_write: bool = False) -> torch.Tensor:
        """The home's tensor, up to date."""
        self.check_whole(record, array)
        self.settle(record, array)
        return self.pipeline.claim(record, array, only_to_read=not may_write)

    @contextmanager
    def edit(self, record: Record, array: Array) -> Iterator[None]:
        """Write to the home's tensor within this block, if this rank `writes` it.

        For a weight, every rank must enter.
        """
        if array is Array.WEIGHT:
            with self.overwrite([record], f"editing {record.name}"), self.edits.of_weight(record):
                yield
        elif array is Array.GRAD:
            with self.gradients.edit(record):
                yield
        else:
            self.settle(record, array)
            with self.pipeline.edit(record, array):
                yield

    @contextmanager
    def overwrite(self, records: Sequence[Record], purpose: str) -> Iterator[None]:
        """On every rank. In this block each writes the weights it owns, and their low halves."""
        for record in records:
            self.weights.forget(record)
        with self._changing(purpose, records), self.pipeline.changing(records):
            yield

    def writes(self, record: Record) -> bool:
        return record.owner == self.ranks.rank

    def release(self, *, unshare: bool = True) -> None:
        """Leave the model with plain parameters, wherever their homes are, and free all else.

        Shared weights are copied if `unshare`, or each rank's edits would show in the others.
        """
        self.weights.forget_all()
        self.edits.settle_all()
        self.pipeline.wait()
        for record in self.records:  # What goes on is checked for the last time.
            for array in record.places.keys() & {Array.WEIGHT, Array.LOW}:
                self.check_whole(record, array)
                self.pipeline.claim(record, array, only_to_read=True)
        copies: Iterable[tuple[Record, torch.Tensor]] = ()
        if self._sharing and unshare:
            copies = private_copies(self.records, self.plan, self.allocator)
        self.pipeline.close()
        for undo in self.on_release:
            undo()
        for record in self.records:
            record.places.clear()
        for record, copy in copies:
            record.param.data = copy
        self.gradients.close()
        self.records = ()
        self.activation_budget = self.early = self._sharing = None
        del self.allocator, self.pipeline, self.weights, self.gradients, self.edits
        self.on_release.clear()
        self.sinks.clear()
        self._bundles, self._first_to_arrive = {}, None
