"""One optimizer step, from the parameter groups to a single call of the core."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from fastoffload._optim.rules import Group, Rule
from fastoffload._optim.state import StateViews
from fastoffload._params.parameters import Parameters
from fastoffload._store.pipeline import Step
from fastoffload._store.record import Record
from fastoffload._system.signals import uninterrupted

Scales = Mapping[Record, float]  # What each stored gradient is multiplied by.


class Update:
    def __init__(self, rule: Rule, parameters: Parameters, state: StateViews) -> None:
        self.rule = rule
        self._parameters = parameters
        self._store = parameters.store
        self._state = state

    def plan(self, group: Group, scales: Scales) -> tuple[dict[Record, Step], list[Tensor]]:
        """The next step of each of these parameters of `group`, and the counters of their steps."""
        settings, sign = self.rule.checked_settings(group), -1 if group.get("maximize") else 1
        counters = self._state.counters(list(scales))
        pairs = zip(scales.items(), counters, strict=True)
        return {r: Step(settings, sign * scale, int(n) + 1) for (r, scale), n in pairs}, counters

    def start(self, due: Sequence[tuple[Group, Scales]], done: Sequence[Record]) -> None:
        """On every rank. It returns at once: whatever needs a weight waits for that weight.

        `done` were updated during backward.
        """
        store, blocks = self._store, self._parameters.blocks
        store.integrity.check_all()
        steps: dict[Record, Step] = {}
        counters: list[Tensor] = []
        for group, scales in due:
            planned, counted = self.plan(group, scales)
            steps |= planned
            counters += counted
        blocks.evict_all()
        self._parameters.exports.flush_all()
        store.undo.forget()
        order = [record for record in store.forward_order() if record in steps]
        mine = [record for record in order if record.spec.owner == store.ranks.rank]
        indivisible = partial(store.pipeline.indivisible, "an optimizer step")
        with uninterrupted(), store.integrity.amid("an update"), ExitStack() as begun:
            # Until the ranks have met, a failure harms nothing. After it, the pipeline must fail
            # before they are told that the weights are written.
            with store.changing("taking a step", [*order, *done]), indivisible():
                begun.enter_context(indivisible())
                store.pipeline.update(mine, [steps[record] for record in mine])
            if counters:
                torch._foreach_add_(counters, 1)
            for record in (*order, *done):
                record.tiny_values = None
            blocks.generation += 1
            store.outdate_graphs(order)
        blocks.prefetch_first()
