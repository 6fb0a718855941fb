"""Saving and restoring an optimizer. Each rank moves the state of the parameters that it owns."""

import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastoffload._checkpoint import filling, state_files, stored
from fastoffload._checkpoint.state_files import Saved
from fastoffload._checkpoint.stored import Param
from fastoffload._engine.optimizer import OffloadOptimizer
from fastoffload._files import jobs, plain_data
from fastoffload._files.sources import Source
from fastoffload._optim.rules import check_group, rule_named
from fastoffload._planning.arrays import Array, state_arrays
from fastoffload._ranks.world import Ranks
from fastoffload._store import moments
from fastoffload._store.masters import LOW_KEYS
from fastoffload.errors import ConfigError

_MEMBERS = ("params", "param_names")


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _MEMBERS}


def _savable(group: Mapping[str, Any]) -> dict[str, Any]:
    """A rule reads only plain values, and anything else in a group is not worth a run."""

    def is_plain(key: str) -> bool:
        try:
            plain_data.encode({key: group[key]}, "param_groups[...]")
        except ConfigError as error:
            warnings.warn(f"fastoffload: left out of the checkpoint: {error}", stacklevel=2)
            return False
        return True

    return {key: value for key, value in _settings(group).items() if is_plain(key)}


def save(directory: Path, optimizer: OffloadOptimizer, ranks: Ranks) -> None:
    state = stored.State(optimizer)
    arrays: dict[str, dict[str, Source]] = {}
    steps = state.steps()
    for param in (each for each in state.all_trained() if each.is_mine):
        own = arrays[param.name] = {}
        if param in steps:
            own["step"] = state_files.scalar(steps[param], torch.int64)
            own |= {spec.name: param.source(a) for a, spec in state_arrays(param.rule).items()}
        if param.saves_low_half:
            own[LOW_KEYS[param.dtype]] = param.source(Array.LOW)
    groups = [
        _savable(group) | {"params": [param.name for param in state.trained(group)]}
        for group in optimizer.param_groups
    ]
    tile_above = optimizer._engine.tiling.setting
    state_files.write(directory, ranks, groups, arrays, state.loss_scale, tile_above)


class _Match(NamedTuple):
    step: int | None
    rule: str | None
    arrays: dict[str, Source]
    low: Source | None


class Restore:
    """Making one checks that all of `saved` fits the optimizer, and changes no value."""

    def __init__(self, optimizer: OffloadOptimizer, saved: Saved) -> None:
        self._optimizer = optimizer
        self._saved = saved
        self._state = stored.State(optimizer)
        groups = optimizer.param_groups
        if len(groups) != len(saved.groups):
            raise self._misfit(f"has {len(saved.groups)} parameter groups, not {len(groups)}")
        self._matches: dict[Param, _Match] = {}
        keys: dict[Param, Any] = {}
        for group, saved_group in zip(groups, saved.groups, strict=True):
            check_group(saved_group)
            keys.update(self._pair(group, saved_group["params"]))
        self._state.train(p for p, key in keys.items() if saved.arrays.get(key))
        optimizer._grow_for_saved(groups, saved.groups)
        for param, key in keys.items():
            if param.rule:
                self._matches[param] = self._match(param, saved.arrays.get(key, {}))
        listed = {key for group in saved.groups for key in group["params"]}
        if stray := [key for key, arrays in saved.arrays.items() if arrays and key not in listed]:
            raise self._misfit(f"has state for {stray[0]}, which is in none of its groups")

    def _misfit(self, cause: str) -> ConfigError:
        return ConfigError(
            f"{str(self._saved.path)!r} {cause}. Resume with the model, the frozen parameters and "
            "the parameter groups that it was saved from, or load only the model."
        )

    def _pair(self, group: dict[str, Any], keys: list[Any]) -> list[tuple[Param, Any]]:
        if all(isinstance(key, str) for key in keys):
            named = set(keys)  # With any that the saved run had thawed.
            params = [p for p in self._state.members(group) if p.rule or p.name in named]
            if differing := sorted({param.name for param in params} ^ set(keys)):
                had = "had" if differing[0] in keys else "did not have"
                raise self._misfit(f"{had} {differing[0]} in a group, unlike this optimizer")
            return [(param, param.name) for param in params]
        if len(keys) != len(group["params"]):  # A pickle numbers them, the frozen ones too.
            raise self._misfit(f"has a group of {len(keys)} parameters, not {len(group['params'])}")
        pairs = zip(group["params"], keys, strict=True)
        return [(param, key) for each, key in pairs if (param := stored.param_of(each))]

    def _match(self, param: Param, arrays: Mapping[str, Source]) -> _Match:
        def checked(key: str, shape: list[int], dtype: torch.dtype | None) -> Source:
            if (source := arrays.get(key)) is None:
                raise self._misfit(f"has no {key} for {param.name}, only {list(arrays)}")
            if list(source.shape) != shape:
                shapes = f"shape {list(source.shape)}, not {shape}"
                raise self._misfit(f"gives the {key} of {param.name} {shapes}")
            if not (source.dtype == dtype if dtype else source.dtype.is_floating_point):
                raise self._misfit(f"has the {key} of {param.name} as {source.dtype}")
            return source

        low_key = LOW_KEYS.get(param.dtype, "")
        has_low = low_key in arrays and Array.LOW in param.record.spec.arrays
        low = checked(low_key, list(param.shape), torch.int16) if has_low else None
        if not arrays.keys() - LOW_KEYS.values():
            return _Match(None, None, {}, low)
        rule, found = moments.saved_rule(param.rule, arrays), {}
        for spec in state_arrays(rule).values():
            dtype, shape = param.record.form(spec)
            found[spec.name] = checked(
                spec.name, list(shape), None if dtype.is_floating_point else dtype
            )
        return _Match(self._step(param, arrays), rule, found, low)

    def _step(self, param: Param, arrays: Mapping[str, Source]) -> int:
        if "step" not in arrays and not rule_named(param.rule).counter:
            return 1
        return state_files.count(arrays.get("step"), f"the step of {param.name}", self._saved.path)

    def _jobs(self, matches: Mapping[Param, _Match]) -> Iterator[jobs.Job]:
        for param, match in matches.items():
            if match.low and not param.record.spec.keeps_master:
                yield from filling.array(param, Array.LOW, match.low)
            if match.arrays:
                yield from filling.rule_state(param, match.rule, match.arrays)

    def _fill_shared_low_halves(self) -> None:
        """Ranks share those of a model that was loaded in fp32, so they change as weights do."""
        matches = self._matches.items()
        lows = {p: match.low for p, match in matches if match.low and p.record.spec.keeps_master}
        if lows:
            mine = {param: low for param, low in lows.items() if param.is_mine}
            work = (job for p, low in mine.items() for job in filling.array(p, Array.LOW, low))
            with stored.overwriting_weights(list(lows)):
                jobs.run(work, "loading the low halves", sum(low.nbytes for low in mine.values()))

    def run(self) -> None:
        """Collective. After the weights, which reset their low halves."""
        mine = {param: match for param, match in self._matches.items() if param.is_mine}
        nbytes = sum(source.nbytes for each in mine.values() for source in each.arrays.values())
        self._fill_shared_low_halves()
        with self._state.overwriting():
            self._state.note_written(param for param, each in self._matches.items() if each.arrays)
            jobs.run(self._jobs(mine), "loading the optimizer's state", nbytes)
        steps = {p: match.step for p, match in self._matches.items() if match.step is not None}
        self._state.set_steps(steps)
        self._state.set_loss_scale(self._saved.loss_scale)
        self._optimizer._engine.tiling.resume(self._saved.tile_above)
        for group, saved in zip(self._optimizer.param_groups, self._saved.groups, strict=True):
            group.update(_settings(saved))
