"""The draw against a full sort, and its frequencies against the softmax."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cpu_backend.kernels.sampling import NO_TOKEN, Draw, Settings
from tests.kernels.support import examples, threads
from tests.kernels.support import variant as variant
from tests.sampling.support import draw_tokens, kept_tokens, logit_rows, verdict

pytestmark = pytest.mark.usefixtures("variant")

ANY_VALUE = (-math.inf, math.nan, math.inf, 3e38, -3e38)

usual_options = st.builds(
    Settings,
    temperature=st.sampled_from([0.01, 0.7, 1.0, 2.0]),
    top_k=st.sampled_from([0, 0, -1, 1, 2, 40, 900, 10**30]),
    top_p=st.sampled_from([1.0, 1.0, 1e-30, 0.3, 0.9, 0.999]),
    min_p=st.sampled_from([0.0, 0.0, 1e-6, 0.1, 1.0]),
    seed=st.integers(-(2**63), 2**64),
)
any_float = st.floats(width=32) | st.sampled_from([1e-45, 1e-38, 1.0])
any_options = st.builds(Settings, any_float, st.integers(), any_float, any_float, st.integers())


@examples(120)
@given(logit_rows(ANY_VALUE))
def test_greedy_takes_the_first_best_token(logits: torch.Tensor) -> None:
    tokens = draw_tokens(logits, [Settings(temperature=0)] * len(logits))
    assert tokens == [verdict(row) or int(row.argmax()) for row in logits]


@examples(120)
@given(logit_rows(), st.lists(usual_options, min_size=4, max_size=4))
def test_filters_keep_what_a_full_sort_keeps(logits: torch.Tensor, options: list[Settings]) -> None:
    options = options[: len(logits)]
    original = logits.clone()
    tokens = draw_tokens(logits, options)
    torch.testing.assert_close(logits, original, rtol=0, atol=0, equal_nan=True)
    assert draw_tokens(logits, options, write_back=True) == tokens
    for row, processed, each, token in zip(original, logits, options, tokens, strict=True):
        kept = processed > -math.inf
        assert (kept_tokens(row, each, -2e-6) <= kept).all()
        assert (kept <= kept_tokens(row, each, 2e-6)).all()
        assert kept[token] if kept.any() else token == NO_TOKEN
        torch.testing.assert_close(processed[kept], row[kept] / each.temperature)


@examples(120)
@given(logit_rows(ANY_VALUE), any_options)
def test_any_values_give_a_possible_token(logits: torch.Tensor, options: Settings) -> None:
    tokens = draw_tokens(logits, [options] * len(logits))
    for row, token in zip(logits, tokens, strict=True):
        if verdict(row):
            assert token == verdict(row)
        else:
            assert token >= 0 and row[token] > -math.inf


@pytest.mark.parametrize("vary", ["position", "seed"])
@pytest.mark.parametrize(
    "options",
    [
        Settings(),
        Settings(temperature=2),
        Settings(top_k=3),
        Settings(top_k=30, temperature=1.5),
        Settings(top_p=0.8),
        Settings(min_p=0.05, temperature=0.7),
        Settings(top_k=50, top_p=0.9, min_p=0.01, temperature=1.3),
    ],
    ids=str,
)
def test_frequencies_follow_the_distribution(options: Settings, vary: str) -> None:
    draws = 20000
    row = 1.5 * torch.randn(150, generator=torch.Generator().manual_seed(0))
    logits = row.expand(draws, -1)
    if vary == "seed":
        tokens = draw_tokens(logits, [replace(options, seed=seed) for seed in range(draws)])
    else:
        tokens = draw_tokens(logits, [options] * draws, list(range(draws)))
    counts = torch.tensor(tokens).bincount(minlength=len(row))

    kept = kept_tokens(row, options)
    assert counts[~kept].sum() == 0
    expected = draws * (row[kept].double() / options.temperature).softmax(0)
    chi_square = ((counts[kept] - expected) ** 2 / expected).sum()
    chance_of_worse = torch.special.gammaincc((kept.sum() - 1) / 2, chi_square / 2)
    assert chance_of_worse > 1e-4


def test_rounding_noise_rarely_changes_a_seeded_draw() -> None:
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(200, 50000, generator=generator)
    noisy = logits + 1e-3 * torch.randn(logits.shape, generator=generator)
    options = [Settings(seed=seed) for seed in range(len(logits))]
    pairs = zip(draw_tokens(logits, options), draw_tokens(noisy, options), strict=True)
    assert sum(before != after for before, after in pairs) <= 2


@pytest.mark.parametrize("team_size", [1, 3, 16])
def test_a_row_depends_on_neither_neighbours_nor_threads(team_size: int) -> None:
    logits = 2 * torch.randn(33, 9001, generator=torch.Generator().manual_seed(0))
    options = [Settings(top_k=row % 3 * 50, top_p=1 - row % 2 / 9, seed=row) for row in range(33)]
    alone = [draw_tokens(row[None], [each])[0] for row, each in zip(logits, options, strict=True)]
    with threads([0] * team_size):
        assert draw_tokens(logits, options) == alone


def test_one_draw_follows_changing_logits_and_buffers() -> None:
    req_indices = torch.zeros(3, dtype=torch.int32)
    draw = Draw(req_indices, torch.zeros_like(req_indices))
    logits = torch.eye(3)
    assert draw(logits) == [0, 1, 2]
    assert draw(logits[:2]) == [0, 1]
    assert draw(logits[1:]) == [1, 2]
    assert draw(logits.copy_(logits.flip(0))) == [2, 1, 0]
    assert draw(logits.view(1, 9)) == [2]


@pytest.mark.parametrize(
    ("logits", "req_index", "complaint"),
    [
        (torch.zeros(1, 4), 2, "req_index is out of range"),
        (torch.zeros(1, 4), -1, "req_index is out of range"),
        (torch.zeros(3, 4), 0, "an element for each row"),
        (torch.zeros(1, 0), 0, "columns"),
        (torch.zeros(4), 0, "dimension"),
        (torch.zeros(1, 8)[:, ::2], 0, "stride"),
        (torch.zeros(1, 4, dtype=torch.bfloat16), 0, "float32"),
    ],
)
def test_bad_arguments_raise(logits: torch.Tensor, req_index: int, complaint: str) -> None:
    req_indices = torch.full((2,), req_index, dtype=torch.int32)
    with pytest.raises(ValueError, match=complaint):
        Draw(req_indices, torch.zeros_like(req_indices))(logits)
