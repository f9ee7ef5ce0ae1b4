"""Finds how each size grows with the tokens from two traces, and checks it against a third."""

from collections.abc import Collection, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch

from cpu_backend.replay.graph import Graph, Size, Unrecordable

_DIFFERENT = "it runs different ops at different token counts"


def generalize(traces: Sequence[Graph], counts: Sequence[int], literals: Collection[int]) -> Graph:
    """One graph that is right for all the counts, of which the first two are consecutive."""
    if len({(len(trace.ops), len(trace.buffers)) for trace in traces}) > 1:
        raise Unrecordable(_DIFFERENT)
    buffers = [
        _merge_buffer(versions, counts, number in literals)
        for number, versions in enumerate(zip(*(trace.buffers for trace in traces), strict=True))
    ]
    ops = _merge([trace.ops for trace in traces], counts)
    return Graph(ops, _merge([trace.result for trace in traces], counts), buffers)


def _merge_buffer(versions: Sequence[Any], counts: Sequence[int], literal: bool) -> Any:
    first = versions[0]
    if any(isinstance(version, Size) for version in versions):
        return _merge(versions, counts)
    if literal and any(_contents(version) != _contents(first) for version in versions):
        raise Unrecordable("it makes a tensor from Python values that change")
    if not literal and any(version is not first for version in versions):
        raise Unrecordable("it reads a tensor that is not the same one in every step")
    return first


def _contents(storage: torch.UntypedStorage) -> list[int]:
    return list(storage.tolist())


def _merge(versions: Sequence[Any], counts: Sequence[int]) -> Any:
    """Walks equal structures together. Only a Size may differ between them."""
    first = versions[0]
    if all(version == first for version in versions[1:]):
        return first
    if any(type(version) is not type(first) for version in versions):
        raise Unrecordable(_DIFFERENT)
    if isinstance(first, Size):
        return _line_through([version.base for version in versions], counts)
    if isinstance(first, tuple | list) and len(set(map(len, versions))) == 1:
        return type(first)(_merge(items, counts) for items in zip(*versions, strict=True))
    if isinstance(first, dict) and all(version.keys() == first.keys() for version in versions):
        return {key: _merge([version[key] for version in versions], counts) for key in first}
    if is_dataclass(first) and not isinstance(first, type):
        names = [field.name for field in fields(first)]
        merged = {name: _merge([getattr(v, name) for v in versions], counts) for name in names}
        return replace(first, **merged)
    raise Unrecordable(_DIFFERENT)


def _line_through(values: Sequence[int], counts: Sequence[int]) -> Size:
    slope = values[1] - values[0]
    size = Size(values[0] - slope * counts[0], slope)
    if [size.at(count) for count in counts] != list(values):
        raise Unrecordable("a size in it is not a linear function of the token count")
    if size.at(1) < 0 <= values[0]:
        raise Unrecordable("a size in it would be negative for one token")
    return size
