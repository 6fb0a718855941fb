"""Arrays that become necessary during training: for parameters that thaw or join the optimizer,
and for sums of many gradients."""

from collections.abc import Collection

from torch._C import DisableTorchFunctionSubclass

from fastoffload._budget.activation_budget import ActivationBudget
from fastoffload._budget.inventory import Training
from fastoffload._budget.replan import Replanner
from fastoffload._compute.blocks import Inputs, PassObserver
from fastoffload._dtypes import PLAIN_SUM_LIMITS
from fastoffload._store.record import Record
from fastoffload.errors import BudgetError, UnsupportedError


class Growth(PassObserver):
    def __init__(
        self, training: Training | None, replanner: Replanner, budget: ActivationBudget | None
    ) -> None:
        self._training = training
        self._replanner = replanner
        self._budget = budget
        self._records = replanner.store.records
        self._frozen = self._find_frozen()

    def _find_frozen(self) -> list[Record]:
        return [r for r in self._records if not (r.spec.has_grad or r.spec.rule)]

    def begin_pass(self, inputs: Inputs) -> None:
        with DisableTorchFunctionSubclass():
            thawed = [record for record in self._frozen if record.param.requires_grad]
        if thawed and self._training:
            self.train(thawed)

    def make_room(self, record: Record, additions: int) -> None:
        """For the sum of that many of its gradients."""
        if not record.spec.has_grad:
            self.train([record])
        if self._training and additions > PLAIN_SUM_LIMITS[record.dtype]:
            before, self._training.additions = self._training.additions, additions
            try:
                self._grow((), f"Summing {additions} or more {record.dtype} gradients exactly")
            except BudgetError:
                self._training.additions = before
                raise

    def train(self, records: Collection[Record]) -> None:
        """Give them gradients, and state if the optimizer has them."""
        first = next(iter(records))
        if not self._training or any(record.dtype not in PLAIN_SUM_LIMITS for record in records):
            raise UnsupportedError(
                f"{first.name} has a gradient, but the model was prepared without an optimizer, or "
                "its dtype cannot be trained. Prepare it with an optimizer, in fp32, fp16 or bf16."
            )
        more = f" and {len(records) - 1} more parameters" * (len(records) > 1)
        self._grow(set(records), f"Training {first.name}{more} from here on")

    def _grow(self, joining: Collection[Record], purpose: str) -> None:
        assert self._training is not None
        replanner, budget, rules = self._replanner, self._budget, self._training.rules()
        specs = [
            self._training.spec_of(r, rules) if r in joining or r.spec.has_grad else r.spec
            for r in self._records
        ]
        before, least = replanner.fitting, budget.least_nbytes if budget else 0
        try:
            replanner.fitting = before.with_specs(specs, replanner.store.plan, least)
            if budget:
                budget.refit(passes_change=bool(joining))
            else:
                replanner.apply(replanner.fitting.plan(replanner.fitting.device))
        except BudgetError as error:
            replanner.fitting = before
            raise BudgetError(f"{purpose} takes more memory. {error}") from None
        self._frozen = self._find_frozen()
