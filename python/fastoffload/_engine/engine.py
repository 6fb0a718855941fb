"""One prepared model. This wires the layers together, and does none of their work."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from fastoffload._budget.activation_budget import ActivationBudget
from fastoffload._budget.fit import Fitting
from fastoffload._budget.growth import Growth
from fastoffload._budget.inventory import Training
from fastoffload._budget.replan import Replanner
from fastoffload._compute.blocks import Blocks
from fastoffload._compute.microbatch_schedule import MicroBatchGroup
from fastoffload._engine.buffers import BufferBroadcast
from fastoffload._engine.timeline import Timeline
from fastoffload._grads.gradients import Gradients
from fastoffload._params.bind import bind_modules
from fastoffload._params.parameters import Parameters
from fastoffload._planning.arrays import Array
from fastoffload._store.move_in import Remainder
from fastoffload._store.move_out import own_copies
from fastoffload._store.record import Record
from fastoffload._store.store import Store
from fastoffload._system import limits
from fastoffload._system.limits import DeviceBudget
from fastoffload._tiles.tiling import Tiling


class Engine:
    def __init__(
        self,
        model: nn.Module,
        store: Store,
        training: Training | None,
        fitting: Fitting,
        room: DeviceBudget,
        tiling: Tiling,
        *,
        verbose: bool,
    ) -> None:
        self.store = store
        self.tiling = tiling
        self.is_training = training is not None
        self.blocks = Blocks(store)
        self.gradients = Gradients(store, self._make_room)
        self.parameters = Parameters(store, self.blocks, self.gradients, self)
        self.timeline: Timeline | None = None

        replanner = Replanner(fitting, store, self.blocks, self.gradients)
        self.activation_budget: ActivationBudget | None = None
        if gauge := limits.gauge_for(store.device):
            widths = [each.out_features for each in model.modules() if isinstance(each, nn.Linear)]
            widest = max(widths, default=0)
            self.activation_budget = ActivationBudget(
                replanner, room, gauge, widest, tiling, verbose
            )
            tiling.before_whole = self.activation_budget.expect_logits
        self.growth = Growth(training, replanner, self.activation_budget)

        remedy = self.activation_budget.remedy if self.activation_budget else fitting.remedy
        self.on_release: list[Callable[[], object]] = []  # From here on, the model changes.
        self.parameters.adopt()
        self.on_release += bind_modules(model, self.parameters, tiling, remedy)
        self.buffers: BufferBroadcast | None = None
        if store.transport:
            self.buffers = BufferBroadcast(model, store.ranks, store.transport)
            self.buffers.send()
            self.buffers.apply()

        observers = self.parameters.exports, self.growth, self.buffers, self.activation_budget
        self.blocks.observers += filter(None, observers)
        store.copies.insert(0, self.blocks)

    def _make_room(self, record: Record, additions: int) -> None:
        self.growth.make_room(record, additions)

    @property
    def is_released(self) -> bool:
        return not self.store.records

    def record_timeline(self, path: Path) -> None:
        store, pipeline = self.store, self.store.pipeline
        source, stalls = pipeline.span_source(), pipeline.stalls
        self.timeline = Timeline(path, store.records, source, stalls, store.ranks.rank)
        self.blocks.observers.insert(0, self.timeline)
        self.on_release.append(weakref.finalize(self, self.timeline.finish))

    def run_microbatches(self, steps: Sequence[Callable[[], Any]], model: nn.Module) -> list[Any]:
        """Call each of `steps`, a micro-batch's forward and backward, block by block."""
        if len(steps) == 1:
            return [steps[0]()]
        bundles, observers = self.parameters.bundles, self.blocks.observers
        layer_count = max(record.layer for record in self.store.records) + 1
        group = MicroBatchGroup(layer_count, self.parameters, self.gradients.as_one_pass)
        try:
            bundles.sink, self.blocks.observers = group, [group, *observers]
            return group.run(steps, model, self.store.device)
        finally:
            bundles.sink, self.blocks.observers = self.parameters, observers

    def before_step(self) -> None:
        """On every rank, once the gradients are settled."""
        if self.timeline:
            self.timeline.end_step()
        if self.activation_budget:
            self.activation_budget.before_step()
        if self.buffers and self.buffers.is_on:
            self.buffers.send()

    def require_state(self, records: Iterable[Record] = ()) -> None:
        """Allocate the optimizer's state now: what waited for the first step, and that of these."""
        if untrained := [record for record in records if not record.spec.rule]:
            self.growth.train(untrained)
        if self.activation_budget:
            self.activation_budget.require_state()

    def _finish_work(self) -> None:
        self.blocks.evict_all()
        self.parameters.exports.flush_all()
        self.store.pipeline.wait()
        for record in self.store.records:  # What goes on is checked for the last time.
            for array in record.places.keys() & {Array.WEIGHT, Array.LOW}:
                self.store.read(record, array)

    def _close(self) -> None:
        for undo in self.on_release:
            undo()
        self.tiling.before_whole = None
        self.parameters.close()
        self.gradients.close()
        self.blocks.close()
        self.store.close()
        for name in vars(self).keys() - {"store"}:
            delattr(self, name)

    def release(self) -> None:
        """Leave the model with plain parameters of its own, and free all else."""
        self._finish_work()
        copies = own_copies(self.store)
        self._close()
        for record, values in copies:
            record.param.data = values

    def hand_over(self) -> dict[nn.Parameter, Remainder]:
        """To another engine. The parameters keep their 16-bit memory, and this is the rest."""
        self._finish_work()
        lows = ((record, record.low) for record in self.store.records)
        rest = {r.param: Remainder(low, r.tiny_values) for r, low in lows if low is not None}
        self._close()
        return rest
