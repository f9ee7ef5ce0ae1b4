"""Awkward logits, and what the sampling kernels should make of them, in plain PyTorch."""

import math

import torch
from hypothesis import strategies as st

from cpu_backend.kernels.sampling import NO_TOKEN, NOT_FINITE, Draw, Settings

LARGEST = torch.finfo(torch.float32).max


@st.composite
def logit_rows(draw: st.DrawFn, specials: tuple[float, ...] = (-math.inf,)) -> torch.Tensor:
    """Flat or peaked rows, some with ties, special values or a gap between rows."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**32)))
    rows = draw(st.integers(0, 4))
    width = draw(st.integers(1, 200) | st.sampled_from([63, 64, 65, 1000, 4099, 50257]))
    logits = torch.randn(rows, width + draw(st.integers(0, 3)), generator=generator)
    logits *= draw(st.sampled_from([0.1, 1, 4, 30]))
    if draw(st.booleans()):
        logits.round_()
    for special in specials:
        share = draw(st.sampled_from([0, 0, 0, 0.01, 0.5, 0.99, 1]))
        logits[torch.rand(logits.shape, generator=generator) < share] = special
    return logits[:, :width]


def cleaned(logits: torch.Tensor) -> torch.Tensor:
    return logits.nan_to_num(-math.inf, LARGEST, -math.inf).double()


def verdict(row: torch.Tensor) -> int | None:
    """What a row yields in place of a token, if none can be drawn from it."""
    if not (row < math.inf).all():
        return NOT_FINITE
    return NO_TOKEN if row.max() == -math.inf else None


def kept_tokens(row: torch.Tensor, options: Settings, slack: float = 0) -> torch.Tensor:
    """Which tokens pass the filters, by a full sort. `slack` loosens the real-valued ones."""
    values, order = cleaned(row).sort(descending=True, stable=True)
    depth = (values[0] - values) / options.temperature
    kept = values > -math.inf
    if options.min_p:
        kept &= depth <= max(0, -math.log(options.min_p) + slack)
    if options.top_k > 0:
        kept[options.top_k :] = False
    if options.top_p < 1:
        probabilities = (-depth).masked_fill(~kept, -math.inf).softmax(0)
        kept[1:] &= probabilities.cumsum(0)[:-1] < options.top_p + slack
    return torch.zeros_like(kept).scatter(0, order, kept)


def draw_tokens(
    logits: torch.Tensor,
    options: list[Settings],
    positions: list[int] | None = None,
    write_back: bool = False,
) -> list[int]:
    """Requests take their places in reverse, so that a row is not its req_index."""
    rows = len(logits)
    req_indices = torch.arange(rows, dtype=torch.int32).flip(0)
    draw = Draw(req_indices, torch.tensor(positions or [0] * rows, dtype=torch.int32))
    for req_index, each in zip(req_indices.tolist(), options, strict=True):
        draw.configure(req_index, each)
    return draw(logits, write_back)
