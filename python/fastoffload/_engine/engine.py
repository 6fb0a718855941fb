"""One prepared model: its weights and gradients in motion, and their place in autograd."""

import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch._C import DisableTorchFunctionSubclass

from fastoffload._engine import device_update, scope, sinks, turns
from fastoffload._engine.early_update import EarlyUpdate, Planner
from fastoffload._engine.edits import Edits
from fastoffload._engine.entry import Entry
from fastoffload._engine.gradients import Gradients
from fastoffload._engine.group import Group
from fastoffload._engine.headroom import Headroom
from fastoffload._engine.homes import Homes
from fastoffload._engine.pipeline import AdamStep, Pipeline
from fastoffload._engine.ranks import Ranks
from fastoffload._engine.relocation import private_copies, relocate
from fastoffload._engine.sharing import Sharing
from fastoffload._engine.split_trial import SplitTrial
from fastoffload._engine.stand_in import stand_in
from fastoffload._engine.timeline import Timeline
from fastoffload._engine.uninterrupted import uninterrupted
from fastoffload._engine.weights import Weights
from fastoffload._engine.wire import Wire
from fastoffload._planning.layout import STATE, Array, Plan
from fastoffload._planning.planner import block_sizes
from fastoffload.errors import EngineError, UnsupportedError

_BACKWARD_OVER_FORWARD = 3  # In time, with gradient checkpointing.


class Engine:
    def __init__(
        self, entries: Sequence[Entry], plan: Plan, homes: Homes, pipeline: Pipeline, ranks: Ranks
    ) -> None:
        self.entries = entries
        self.plan = plan
        self.pipeline = pipeline
        self.device = pipeline.device
        self.homes = homes
        self.ranks = ranks
        self.wire = Wire(self.device, next(ranks.serials)) if ranks.size > 1 else None
        self.weights = Weights(entries, pipeline, plan)
        self.gradients = Gradients(entries, pipeline, plan.outbox_nbytes, ranks, self.wire)
        self.edits = Edits(pipeline)
        self.headroom: Headroom | None = None
        self.early: EarlyUpdate | None = None
        largest_block = max(block_sizes(plan.tensors, Array.WEIGHT).values())
        self._sharing = self.wire and Sharing(pipeline, ranks, self.wire, largest_block)
        self.gradient_count = 0  # That have been handed in, ever.
        self.on_release: list[Callable[[], object]] = []
        self.sinks = sinks.Sinks(self.device, self)
        self._bundles = sinks.bundles(entries)
        self._first_to_arrive: Entry | None = None  # Of this step's gradients.
        self._backward_began = time.monotonic()  # The last such pass.
        self._trial = SplitTrial()
        self._half_loaded: set[tuple[Entry, Array]] = set()
        self._under_way: list[str] = []  # What is changing the model.

    @property
    def is_training(self) -> bool:
        return any(entry.is_trained for entry in self.entries)

    def sink(self, entry: Entry) -> torch.Tensor:
        return self.sinks.of(entry)

    def record_timeline(self, path: Path) -> None:
        source, stalls = self.pipeline.span_source(), self.pipeline.stalls
        self.weights.timeline = Timeline(path, self.entries, source, stalls, self.ranks.rank)
        self.on_release.append(weakref.finalize(self, self.weights.timeline.finish))

    def update_in_backward(self, planner: Planner) -> None:
        self.require_state()
        self.early = EarlyUpdate(self, planner)
        self.weights.before_refetch = self.early.check_unused

    def run_group(self, steps: Sequence[Callable[[], Any]], model: torch.nn.Module) -> list[Any]:
        """Call each of `steps`, a micro-batch's forward and backward, block by block."""
        if len(steps) == 1:
            return [steps[0]()]
        self.weights.group = Group(self.entries, self._deliver_sums, self.gradients.as_one_pass)
        try:
            return self.weights.group.run(steps, model, self.device)
        finally:
            self.weights.group = None

    def for_compute(self, entry: Entry) -> torch.Tensor:
        """What stands for the parameter in forward and backward."""
        if self._half_loaded:
            self.check_whole(entry, Array.WEIGHT)
        if self.early:
            self.early.check_unused(entry)
        weights = self.weights
        at_hand = weights.at_hand  # Once, since threads may share a model that is all resident.
        if weights.here != (entry.block, scope.backward_id()) or entry not in at_hand:
            weights.reach(entry.block)
            if self.headroom and self.headroom.watching:
                self.headroom.visit(entry)
            at_hand = weights.take_up(entry.block)
        with DisableTorchFunctionSubclass():
            tracked = torch.is_grad_enabled() and entry.param.requires_grad
            weight = self._tracked(entry, at_hand) if tracked else at_hand[entry].detach()
        made = stand_in(entry.param, weight, partial(weights.assume_edited, entry))
        if self.early:
            made.may_change_in_backward = True
        return made

    def _tracked(self, entry: Entry, at_hand: Mapping[Entry, torch.Tensor]) -> torch.Tensor:
        """A call into autograd costs more than a kernel launch, so neighbours share one.

        Each read still has an output of its own, so the sums do not depend on who shares.
        """
        grafted = self.weights.grafted
        if (weight := grafted.get(entry)) is None:
            bundle = [entry] if entry in grafted else self._bundles[entry]
            bundle = [each for each in bundle if each.param.requires_grad]
            made = self.sinks.graft(bundle, at_hand)
            grafted.update(zip(bundle, made, strict=True))
            weight = made[bundle.index(entry)]
        grafted[entry] = None
        return weight

    def take_gradient(
        self, entry: Entry, grad: torch.Tensor, *, assigned: bool = False, gather: bool = False
    ) -> None:
        self.gradient_count += 1
        if self.early and entry.is_trained:
            self.early.take(entry, grad)
            return
        if not self._first_to_arrive:
            self._first_to_arrive = entry
            self._trial.end()
            self.pipeline.read_ahead(self.weights.forward_order())
        if entry is self._first_to_arrive:
            self._backward_began = time.monotonic()
        self.gradients.add(entry, grad, assigned=assigned, gather=gather)

    def take_from_sink(self, index: int, grad: torch.Tensor, is_last: bool) -> None:
        entry = self.entries[index]
        self.weights.reach(entry.block)
        grad = sinks.run_hooks_before(entry, grad)
        if (group := self.weights.group) and turns.current():
            group.add(entry, grad)
            return
        self.take_gradient(entry, grad, gather=True)
        if is_last:
            self.gradients.send_gathered()
        sinks.run_hooks_after(entry)

    def take_from_parameter(self, index: int, grad: torch.Tensor) -> None:
        self.take_gradient(self.entries[index], grad)

    def _deliver_sums(self, sums: Iterable[tuple[Entry, torch.Tensor]]) -> None:
        for entry, grad in sums:
            self.take_gradient(entry, grad, gather=True)
            sinks.run_hooks_after(entry)
        self.gradients.send_gathered()

    def require_state(self) -> None:
        """Give the moments their homes now, if those were waiting for the first step."""
        if self.headroom:
            self.headroom.require_state()

    def replan(self, plan: Plan) -> None:
        """Move what `plan` has elsewhere. Other ranks are not concerned."""
        self.weights.forget_all()
        self.gradients.flush()
        self.pipeline.wait()
        self._empty_cache()
        try:
            relocate(self.entries, plan, self.homes, self.pipeline, self.gradients.exists)
            self.plan = plan
        finally:
            self.weights.follow(self.plan)
            self._empty_cache()

    def _empty_cache(self) -> None:
        """A home cut from a cached segment would pin all of it."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # Queued kernels may still read a freed slot.
            torch.cuda.empty_cache()

    def _changing(self, purpose: str, entries: Sequence[Entry]) -> AbstractContextManager[None]:
        return self._sharing.change(purpose, entries) if self._sharing else nullcontext()

    def update(
        self, steps: Mapping[Entry, AdamStep | None], counters: Iterable[torch.Tensor]
    ) -> None:
        """Do the GPU's part, and start the core's. Whatever needs a weight waits for that weight.

        None stands for the step of a tensor that another rank owns. `counters` each gain 1.
        """
        for half_loaded in self._half_loaded:
            self.check_whole(*half_loaded)
        self.gradients.flush()
        self.weights.forget_all()
        self.edits.before_update()
        order = [entry for entry in self.weights.forward_order() if entry in steps]
        mine = {entry: step for entry in order if (step := steps[entry])}
        room = self.plan.outbox_nbytes + (self.headroom.unused_nbytes() if self.headroom else 0)
        forward_seconds = (time.monotonic() - self._backward_began) / _BACKWARD_OVER_FORWARD
        shares = self._trial.begin()
        indivisible = partial(self.pipeline.indivisible, "an optimizer step")
        with uninterrupted() as is_interrupted, self._amid("an update"), ExitStack() as begun:
            share = device_update.Share(forward_seconds, is_interrupted) if shares else None
            # Until the ranks have met, a failure harms nothing. After it, the pipeline must fail
            # before they are told that the weights are written.
            with self._changing("taking a step", order), indivisible():
                begun.enter_context(indivisible())
                device_update.update(self.pipeline, mine, room, share)
            for counter in counters:
                counter.add_(1)
            self._first_to_arrive = None
            self.weights.follow_update()
            with DisableTorchFunctionSubclass():  # So that autograd notices a graph from before.
                changed = [tensor for entry in order for tensor in (entry.param, entry.weight)]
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
    def loading(self, entries: Sequence[Entry], *arrays: Array) -> Iterator[None]:
        """If this block raises, these arrays are refused until another one has filled them."""
        loaded = {(entry, array) for entry in entries for array in arrays}
        try:
            self._half_loaded -= loaded
            with self._amid("a load"):
                yield
        except BaseException:
            self._half_loaded |= loaded
            raise

    def loading_state(self) -> AbstractContextManager[None]:
        return self.loading([entry for entry in self.entries if entry.is_trained], *STATE)

    def check_whole(self, entry: Entry, array: Array) -> None:
        if self.early:
            self.early.check_finished()
        if (entry, array) in self._half_loaded:
            what = "weight" if array is Array.WEIGHT else "optimizer state"
            raise EngineError(
                f"A checkpoint failed to load part way, and the {what} of {entry.name} may be half "
                "old and half new. Call fastoffload.load_checkpoint(), or resume, again."
            )

    def check_savable(self, entry: Entry, array: Array) -> None:
        """A signal handler, a hook or another thread may ask for a save at any moment."""
        self.check_whole(entry, array)
        early = ["an update in backward"] if self.early and self.early.is_open else []
        if changes := early + self._under_way:
            raise UnsupportedError(
                f"A save began in the middle of {changes[0]}, so it would hold no whole step. Let "
                "a signal handler or a hook only set a flag, and save after optimizer.step()."
            )

    def settle(self, entry: Entry, array: Array) -> None:
        """Bring home what is elsewhere of an array. The caller then waits for it."""
        if array is Array.WEIGHT:
            self.weights.flush(entry)
        elif array is Array.GRAD:
            self.gradients.apply_factor(entry)
        elif array is Array.LOW:
            self.edits.settle(entry)

    def read(self, entry: Entry, array: Array, *, may_write: bool = False) -> torch.Tensor:
        """The home's tensor, up to date."""
        self.check_whole(entry, array)
        self.settle(entry, array)
        return self.pipeline.claim(entry, array, only_to_read=not may_write)

    @contextmanager
    def edit(self, entry: Entry, array: Array) -> Iterator[None]:
        """Write to the home's tensor within this block, if this rank `writes` it.

        For a weight, every rank must enter.
        """
        if array is Array.WEIGHT:
            with self.overwrite([entry], f"editing {entry.name}"), self.edits.of_weight(entry):
                yield
        elif array is Array.GRAD:
            with self.gradients.edit(entry):
                yield
        else:
            self.settle(entry, array)
            with self.pipeline.edit(entry, array):
                yield

    @contextmanager
    def overwrite(self, entries: Sequence[Entry], purpose: str) -> Iterator[None]:
        """On every rank. In this block each writes the weights it owns, and their low halves."""
        for entry in entries:
            self.weights.forget(entry)
        with self._changing(purpose, entries), self.pipeline.changing(entries):
            yield

    def writes(self, entry: Entry) -> bool:
        return entry.owner == self.ranks.rank

    def release(self, *, unshare: bool = True) -> None:
        """Leave the model with plain parameters, wherever their homes are, and free all else.

        Shared weights are copied if `unshare`, or each rank's edits would show in the others.
        """
        self.weights.forget_all()
        self.edits.settle_all()
        self.pipeline.wait()
        for entry in self.entries:  # What goes on is checked for the last time.
            for array in entry.homes.keys() & {Array.WEIGHT, Array.LOW}:
                self.check_whole(entry, array)
                self.pipeline.claim(entry, array, only_to_read=True)
        copies: Iterable[tuple[Entry, torch.Tensor]] = ()
        if self._sharing and unshare:
            copies = private_copies(self.entries, self.plan, self.homes)
        self.pipeline.close()
        for undo in self.on_release:
            undo()
        for entry in self.entries:
            entry.homes.clear()
        for entry, copy in copies:
            entry.param.data = copy
        self.gradients.close()
        self.entries = ()
        self.headroom = self.early = self._sharing = None
        del self.homes, self.pipeline, self.weights, self.gradients, self.edits
        self.on_release.clear()
        self.sinks.clear()
        self._bundles, self._first_to_arrive = {}, None
