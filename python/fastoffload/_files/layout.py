"""How a model's tensors relate to those in its files, which may be renamed, split or fused.

The model's own conversion is run on tensors without data, and watched. Nearly every saved tensor
turns out to be a view of one weight, and so can be streamed in both directions.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fastoffload._files.sources import Source, cast, computed, from_tensor, joined, window
from fastoffload.errors import UnsupportedError

Convert = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]


class _Part(NamedTuple):
    """A saved tensor."""

    form: Tensor  # On the meta device. If it is a view, its strides and offset are in its origin.
    origins: tuple[str, ...]
    is_view: bool

    @property
    def is_window(self) -> bool:
        return self.is_view and self.form.is_contiguous()

    def of(self, origin: Tensor) -> Tensor:
        return origin.as_strided(self.form.shape, self.form.stride(), self.form.storage_offset())


class _Tracer(TorchFunctionMode):
    def __init__(self, forms: Mapping[str, Tensor], *, keep_views: bool) -> None:
        super().__init__()
        self._keep_views = keep_views
        self.origins = {form.untyped_storage(): {name} for name, form in forms.items()}
        self.untouched = set(self.origins)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if self._keep_views and func is Tensor.contiguous:
            return args[0]
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        versions = [tensor._version for tensor in inputs]
        result = func(*args, **(kwargs or {}))
        edited = [t for t, version in zip(inputs, versions, strict=True) if t._version != version]
        self.untouched -= {tensor.untyped_storage() for tensor in edited}
        origins = {name for t in inputs for name in self.origins.get(t.untyped_storage(), ())}
        for out in (*tree_leaves(result), *edited):
            if isinstance(out, Tensor) and out.untyped_storage() not in self.untouched:
                self.origins.setdefault(out.untyped_storage(), set()).update(origins)
        return result


def _trace(convert: Convert, sources: Mapping[str, Source], keep_views: bool) -> dict[str, _Part]:
    with torch.inference_mode(False):
        forms = {n: torch.empty(s.shape, dtype=s.dtype, device="meta") for n, s in sources.items()}
        tracer = _Tracer(forms, keep_views=keep_views)
        with tracer:
            converted = convert(dict(forms))
    parts = {}
    for name, form in converted.items():
        storage = form.untyped_storage()
        origins = tuple(sorted(tracer.origins.get(storage, ())))
        if form.is_meta and not origins:
            raise RuntimeError(f"{name} comes from no weight that can be told")
        is_view = storage in tracer.untouched and form.dtype == forms[origins[0]].dtype
        parts[name] = _Part(form, origins, is_view)
    return parts


class Layout:
    """`convert` takes some or all of the tensors that `sources` describes to their saved form."""

    def __init__(self, convert: Convert, sources: Mapping[str, Source]) -> None:
        self._convert = convert
        self._sources = sources
        try:
            self.parts = _trace(convert, sources, keep_views=True)
        except RuntimeError:  # It needed a tensor that really is contiguous.
            self.parts = _trace(convert, sources, keep_views=False)
        self._made_from: defaultdict[str, list[str]] = defaultdict(list)
        for name, part in self.parts.items():
            for origin in part.origins:
                self._made_from[origin].append(name)

    def saved_names(self, name: str) -> list[str]:
        return self._made_from[name]

    def saved(self) -> dict[str, Source]:
        @lru_cache(maxsize=1)  # The parts of one tensor follow one another.
        def converted(origins: tuple[str, ...]) -> Mapping[str, Tensor]:
            return self._convert({name: self._sources[name].whole() for name in origins})

        def source_of(name: str, part: _Part) -> Source:
            if not part.origins:  # A constant.
                return from_tensor(part.form)
            form, origin = part.form, self._sources[part.origins[0]]
            if part.is_window:
                return window(origin, int(form.storage_offset()), form.shape)
            if part.is_view:
                return computed(form.dtype, form.shape, partial(_gather, origin, form))
            return computed(form.dtype, form.shape, lambda: converted(part.origins)[name])

        return {name: source_of(name, part) for name, part in self.parts.items()}

    def is_in(self, name: str, saved: Mapping[str, Source]) -> bool:
        names = self._made_from[name]
        return bool(names) and all(
            each in saved and saved[each].shape == self.parts[each].form.shape for each in names
        )

    def restored(self, name: str, saved: Mapping[str, Source]) -> Source:
        """The model's tensor `name`, in the dtype of the file."""
        shape = self._sources[name].shape
        names = sorted(self._made_from[name], key=lambda n: self.parts[n].form.storage_offset())
        dtype, end = saved[names[0]].dtype, 0
        for part in (self.parts[each] for each in names):
            follows = part.is_window and part.form.storage_offset() == end
            end = end + part.form.numel() if follows else -1
        if end == shape.numel():
            return joined([cast(saved[each], dtype) for each in names], shape)
        return computed(dtype, shape, partial(self._scatter, name, saved, dtype))

    def _scatter(self, name: str, saved: Mapping[str, Source], dtype: torch.dtype) -> Tensor:
        parts = {each: self.parts[each] for each in self._made_from[name]}
        count = self._sources[name].count
        result = torch.zeros(count, dtype=dtype, device="cpu")
        filled = torch.zeros(count, dtype=torch.bool, device="cpu")
        if all(part.is_view for part in parts.values()):
            for each, part in parts.items():
                part.of(result).copy_(saved[each].whole())
                part.of(filled).fill_(True)
        else:
            places = self._convert(self._numbered(name, parts))
            for each in parts:
                place, values = places[each].reshape(-1), saved[each].whole().view(-1)
                if not place.is_floating_point():
                    own = (place > 0) & (place <= count)
                    result[place[own] - 1] = values[own].to(dtype)
                    filled[place[own] - 1] = True
        if not filled.all():
            raise UnsupportedError(
                f"{name} cannot be rebuilt from {', '.join(parts)}, since saving did more than "
                "move its values. Load this checkpoint with from_pretrained instead."
            )
        return result

    def _numbered(self, name: str, parts: Mapping[str, _Part]) -> dict[str, Tensor]:
        """Converting these shows where each element of `name` went. It counts from 1."""
        source = self._sources[name]
        dtype = torch.int32 if source.count < 2**31 - 1 else torch.int64
        others = {origin for part in parts.values() for origin in part.origins} - {name}
        numbers = torch.arange(1, source.count + 1, dtype=dtype, device="cpu").view(source.shape)
        zeros = {n: torch.zeros(self._sources[n].shape, dtype=dtype, device="cpu") for n in others}
        return zeros | {name: numbers}


def _gather(origin: Source, form: Tensor) -> Tensor:
    """Reads no more of `origin` than the view spans."""
    last = sum((n - 1) * step for n, step in zip(form.shape, form.stride(), strict=True))
    span = window(origin, int(form.storage_offset()), torch.Size([last + 1])).whole()
    return span.as_strided(form.shape, form.stride())
