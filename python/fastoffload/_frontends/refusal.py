"""When a job is refused at its start, the remedies that `fastoffload plan` would list."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from fastoffload._compute.partition import choose_dtypes
from fastoffload._engine.prepare import limits_of
from fastoffload._forecast import advice
from fastoffload._forecast.dry_run import DTYPES, device_budget, dry_run
from fastoffload._forecast.longest import longest_sequence
from fastoffload._forecast.running import scenario_of
from fastoffload._optim.rules import ADAM, rule_of, rules_of
from fastoffload._planning.remedies import Search
from fastoffload._planning.scenario import USUAL_SEQ_LEN, Forecast, Scenario, Work, Workload
from fastoffload._ranks.world import Ranks
from fastoffload.config import Config
from fastoffload.errors import BudgetError

Facts = Callable[[], Mapping[str, Any]]  # The fields of a Scenario that a front end knows.
_LONG_SEQ_LEN = 4096  # From here on, the length is a likely cause.


def _transformer_in(model: nn.Module) -> Any:
    kind = getattr(sys.modules.get("transformers"), "PreTrainedModel", ())
    return next((module for module in model.modules() if isinstance(module, kind)), None)


def _without_activations(model: nn.Module, scenario: Scenario) -> Workload:
    """Nobody knows what any other model takes as its input."""
    count = sum(param.numel() for param in model.parameters())
    forward = Work(2 * count * scenario.batch * scenario.seq_len, 0)
    return Workload([(0, 0)], 0, forward, forward * 2, "the model is not one of transformers")


class Refusal:
    """Adds the remedies to a BudgetError that passes through `explaining`, and the longest
    sequence that fits to any lack of memory in a job with long ones."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        config: Config,
        options: Mapping[str, Any],
        facts: Facts,
    ) -> None:
        self._model = model
        self._optimizer = optimizer
        self._config = config
        self._dtype = options.get("dtype")
        self._accumulate = options.get("accumulation_steps") or 1
        self._facts = facts

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except (BudgetError, torch.OutOfMemoryError) as error:
            is_refused = isinstance(error, BudgetError)
            is_long = False
            with suppress(Exception):  # The data set's code must hide nothing either.
                is_long = self._facts().get("seq_len", 0) >= _LONG_SEQ_LEN
            if (model := self._model) in limits_of and (is_refused or is_long):
                if self._config.verbose and sys.stderr.isatty() and not Ranks.current().local_rank:
                    print("fastoffload: the job does not fit. Finding remedies...", file=sys.stderr)
                try:
                    more = "\n".join(self._lines(model, is_refused, is_long))
                except Exception as failure:  # It runs the model's code, and must hide nothing.
                    more = f"The search for other remedies failed: {failure!r}."
                error.args = (f"{error}\n{more}",)
            raise

    def _job(self, model: nn.Module, transformer: Any, most_tokens: int | None) -> dict[str, Any]:
        counts = Counter[torch.dtype]()
        for param in model.parameters():
            counts[self._dtype or param.dtype] += param.numel()
        rules = [rule_of(self._optimizer, group) for group in self._optimizer.param_groups]
        can_checkpoint = transformer is not None and transformer.supports_gradient_checkpointing
        is_checkpointing = any(vars(m).get("gradient_checkpointing") for m in model.modules())
        return {
            "dtype": max(DTYPES, key=lambda name: counts[DTYPES[name]]),
            "optimizer": "adamw" if ADAM in rules else rules[0].family,
            "batch": 1,
            "seq_len": min(USUAL_SEQ_LEN, most_tokens or USUAL_SEQ_LEN),
            "accumulate": self._accumulate,
            # On, for a model that has none, so that it is not proposed.
            "gradient_checkpointing": not can_checkpoint or is_checkpointing,
            "loop": "manual",
            **self._facts(),
        }

    def _lines(self, model: nn.Module, is_refused: bool, is_long: bool) -> Iterator[str]:
        skeleton = None
        if (transformer := _transformer_in(model)) is not None:
            from fastoffload._frontends.skeleton import Skeleton

            skeleton = Skeleton(type(transformer).__name__, like=transformer)
        job = self._job(model, transformer, skeleton.most_tokens if skeleton else None)
        now = scenario_of(limits_of[model], self._config, job)

        def foresee(s: Scenario) -> Forecast:
            dtypes = choose_dtypes(model, self._dtype if s.dtype == now.dtype else DTYPES[s.dtype])
            total = device_budget(s).total
            workload = skeleton.workload(s, total) if skeleton else _without_activations(model, s)
            return dry_run(model, s, workload, dtypes, rules_of(self._optimizer, s.moments))

        forecast = foresee(now)
        tokens = f"micro-batches of {now.batch} x {now.seq_len:,} tokens"
        if forecast.fits:
            yield f"No other remedy is known, since the job was expected to fit with {tokens}."
            return
        if is_long and skeleton:
            yield longest_sequence(forecast, foresee, skeleton.most_tokens).describe()
        if not is_refused:
            return
        search, given = Search(forecast, foresee), self._given()
        remedies = search.remedies()
        patches = sys.modules.get("fastoffload._frontends.patches")
        call = advice.ENABLE if patches and patches.enabled else advice.CONFIG
        yield from advice.remedy_lines(remedies, given, call)
        if remedies and (speedups := search.speedups(remedies[0].change)):
            yield ""
            yield from advice.speedup_lines(speedups, given, call)
        why = forecast.workload.untraced
        yield f"\nThese are projections, for {tokens} and typical rates."
        if why:
            yield f"Activations are {'roughly' if skeleton else 'not'} counted: {why}."

    def _given(self) -> dict[str, Any]:
        usual = asdict(Config())
        settings = {name: v for name, v in asdict(self._config).items() if v != usual[name]}
        if directories := settings.get("swap_dir"):
            settings["swap_dir"] = tuple(map(str, directories))
        return settings
