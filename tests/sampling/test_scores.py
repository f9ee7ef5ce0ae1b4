"""Best tokens, log-probabilities, ranks and grammar masks against PyTorch."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cpu_backend.kernels import sampling
from tests.kernels.support import examples
from tests.kernels.support import variant as variant
from tests.sampling.support import cleaned, logit_rows

pytestmark = pytest.mark.usefixtures("variant")

any_rows = logit_rows((-math.inf, math.nan, math.inf))


@examples(120)
@given(any_rows, st.sampled_from([0, 1, 2, 20, 700, 10**6]))
def test_top_tokens_match_a_stable_sort(logits: torch.Tensor, count: int) -> None:
    expected = cleaned(logits).argsort(dim=1, descending=True, stable=True)[:, :count]
    assert torch.equal(sampling.top_tokens(logits, expected.shape[1]), expected.int())


@examples(120)
@given(any_rows, st.integers(1, 9), st.booleans())
def test_scores_and_ranks(logits: torch.Tensor, count: int, normalize: bool) -> None:
    generator = torch.Generator().manual_seed(count)
    tokens = torch.randint(logits.shape[1], (len(logits), count + 1), generator=generator)
    values = cleaned(logits)
    expected = (values.log_softmax(1) if normalize else values).gather(1, tokens)
    expected[expected.isnan()] = -math.inf
    tokens[:, -1], expected[:, -1] = -1, -math.inf

    scores, ranks = sampling.score_tokens(logits, tokens.int(), normalize)
    torch.testing.assert_close(scores, expected.float(), rtol=1e-6, atol=2e-6)
    assert torch.equal(ranks, (values >= values.gather(1, tokens[:, :1])).sum(1).int())


@examples(120)
@given(logit_rows(()), st.integers(-1, 1), st.data())
def test_masks(logits: torch.Tensor, spare_words: int, data: st.DataObject) -> None:
    rows = data.draw(st.permutations(range(len(logits))))[: data.draw(st.integers(0, 4))]
    width = logits.shape[1]
    words = -(-width // 32) + spare_words
    generator = torch.Generator().manual_seed(width)
    masks = torch.randint(-(2**31), 2**31, (len(rows), words), generator=generator).int()
    bits = (masks[:, :, None] >> torch.arange(32) & 1).flatten(1)
    allowed = torch.nn.functional.pad(bits, (0, 32))[:, :width].bool()
    expected = logits.clone()
    expected[rows] = expected[rows].masked_fill(~allowed, -math.inf)

    numbers = [rows.index(row) if row in rows else -1 for row in range(len(logits))]
    sampling.mask_(logits, numbers, masks)
    assert torch.equal(logits, expected)


def test_bad_arguments_raise() -> None:
    logits, tokens = torch.zeros(2, 5), torch.zeros(2, 1, dtype=torch.int32)
    with pytest.raises(ValueError, match="more tokens"):
        sampling.top_tokens(logits, 6)
    with pytest.raises(ValueError, match="token is out of range"):
        sampling.score_tokens(logits, tokens + 5)
    with pytest.raises(ValueError, match="needs its tokens"):
        sampling.score_tokens(logits, tokens[:1])
    with pytest.raises(ValueError, match="int32"):
        sampling.score_tokens(logits, tokens.long())
    with pytest.raises(ValueError, match="mask index is out of range"):
        sampling.mask_(logits, [0, 1], tokens[:1])
