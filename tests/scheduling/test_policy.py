"""The arithmetic of fair steps."""

from hypothesis import given
from hypothesis import strategies as st

from cpu_backend.plugin.fairness import policy
from cpu_backend.plugin.fairness.policy import Prompt, divide


def test_each_size_class_holds_four_times_the_last():
    sizes = [1, 64, 65, 256, 257, 1024, 1025, 4096]
    assert [policy.size_class(each) for each in sizes] == [0, 0, 1, 1, 2, 2, 3, 3]


def test_the_size_settles_where_a_step_takes_one_gap():
    def seconds(tokens):
        return 0.05 + tokens / 500

    for size in (20, 3000):
        for _ in range(8):
            size = policy.resized(size, size, seconds(size))
        assert abs(seconds(size) - policy.GAP_SECONDS) < 0.01
    assert policy.resized(100, 8, seconds(8)) == 100
    assert policy.resized(100, 8, 5.0) < 8


def test_prompts_keep_a_floor_and_get_more_when_nothing_streams():
    assert policy.prompt_budget(100, 4, is_streamed=True) == 92
    assert policy.prompt_budget(100, 4, is_streamed=False) == 396
    assert policy.prompt_budget(3, 4, is_streamed=True) == 32
    assert policy.prompt_budget(100, 200, is_streamed=True) == 200


def test_shares():
    short, long, whole = Prompt("short", 40), Prompt("long", 4000), Prompt("whole", 500, True)
    assert divide([short, long], 100, 1000) == {"short": 40, "long": 60}
    assert divide([short, long], 32, 1000) == {"short": 40}
    assert divide([short, long], 32, 10) == {"short": 10}
    assert divide([Prompt("a", 300), long], 100, 1000, long) == {"long": 50, "a": 50}
    assert divide([long], 100, 1000, long) == {"long": 100}
    assert divide([whole, short], 100, 1000) == {"whole": 500}
    assert divide([short, whole], 100, 1000) == {"short": 40}
    assert divide([short, whole], 100, 1000, whole) == {"whole": 500, "short": 40}


@given(
    st.lists(st.tuples(st.integers(1, 500), st.booleans()), min_size=1, max_size=8),
    st.integers(1, 300),
    st.integers(1, 600),
    st.booleans(),
)
def test_a_step_is_never_empty_and_never_overfull(sizes, budget, room, has_overdue):
    prompts = [Prompt(str(number), *each) for number, each in enumerate(sizes)]
    shares = divide(prompts, budget, room, prompts[-1] if has_overdue else None)
    assert 0 < sum(shares.values()) <= room
    assert all(shares.get(each.id, 0) <= each.tokens for each in prompts)
    assert not has_overdue or shares[prompts[-1].id] > 0
