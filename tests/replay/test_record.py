"""Replay against PyTorch running the same function eagerly, on values that it never recorded."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from cpu_backend import replay
from cpu_backend.kernels import linear, norm, pointwise, team
from tests.kernels.support import examples, threads

MOST, WIDTH = 300, 96
X = torch.zeros(MOST, WIDTH)
IDS = torch.zeros(MOST, dtype=torch.int64)
TABLE, WEIGHT = torch.randn(40, WIDTH), torch.randn(WIDTH)
FREQUENCIES = torch.rand(16)


def check(step, counts=(1, 2, 7, MOST, 5), **options):
    program = replay.record(step, MOST, **options)
    for tokens in counts:
        X.normal_()
        IDS.random_(40)
        torch.testing.assert_close(program(tokens), step(tokens), rtol=1e-4, atol=1e-4)
    return program


def rotary_in_torch(n):
    heads = X[None, :n].view(1, n, 3, 32).transpose(1, 2)
    angles = (FREQUENCIES[None, :, None] @ IDS[None, None, :n].float()).transpose(1, 2)
    angles = torch.cat((angles, angles), -1)[:, None]
    turned = torch.cat((-heads[..., 16:], heads[..., :16]), -1)
    return (heads * angles.cos() + turned * angles.sin()).transpose(1, 2).reshape(n, WIDTH)


def in_place(n):
    x = X[:n].clone()
    x[:, :10].mul_(3).tanh_()
    x[:, 10:20] = 2.5
    x[:, 20:30] = x[:, :10]
    return x.div_(2), torch.zeros_like(x)


NATIVE = {
    "rotary": rotary_in_torch,
    "in place": in_place,
    "norm by hand": lambda n: X[:n] * (X[:n].pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * WEIGHT,
    "norms": lambda n: F.layer_norm(F.rms_norm(X[:n], (WIDTH,), WEIGHT, 1e-6), (WIDTH,), WEIGHT),
    "look-ups": lambda n: F.embedding(IDS[None, :n], TABLE) - TABLE.index_select(0, IDS[:n]) * 2,
    "activations": lambda n: F.gelu(X[:n]) + F.silu(X[:n]) ** 3 / (X[:n].sigmoid() + 1),
    "flattened heads": lambda n: X[:n].view(-1, 8).relu().view(n, -1) + X[:n],
    "stack": lambda n: torch.stack((X[:n, ::2], X[:n, 1::2]), -1).flatten(1),
    "literal": lambda n: X[:n] * torch.tensor(1.5).add_(1),
    "a row for all": lambda n: (y := X[:n] + 1) - y[:1],
    "the last row for all": lambda n: (y := X[:n] + 1) - y[n - 1],
    "shifted rows": lambda n: (y := X[:n] * 2)[1:] - y[:-1],
    "rows as columns": lambda n: (y := X[:n] * 2).view(WIDTH, n).T + y,
    "rows in two planes": lambda n: (
        (y := X[:n] * 2).view(2, n, -1).transpose(0, 1) + y.view(n, 2, -1)
    ),
}


@pytest.mark.parametrize("name", NATIVE)
def test_native_ops_match_pytorch(name, variant):
    assert not check(NATIVE[name]).foreign_ops


def test_negative_indices_count_from_the_end():
    assert check(lambda n: TABLE[IDS[:n] - 20]).foreign_ops == {"aten::sub.Tensor": 1}


def test_other_ops_run_in_pytorch_and_are_named():
    def step(n):
        values, order = (X[:n] * 2).cumsum(0).sort(-1)
        return {"sum": values + torch.arange(n)[:, None], "order": order.clamp_(max=5)}

    program = check(step)
    assert len(program.foreign_ops) == 4
    assert "2 of 6 ops are native (33%)" in replay.summary([program])
    assert "aten::cumsum" in replay.summary([program])


def test_ops_between_products_fuse_and_share_memory():
    up = linear.pack(torch.randn(4 * WIDTH, WIDTH) / 10)
    down = linear.pack(torch.randn(WIDTH, 2 * WIDTH) / 10)

    def layers(count):
        def step(n):
            x = residual = X[:n]
            for _ in range(count):
                x, residual = norm.add_rms_norm(x, residual, WEIGHT, 1e-5)
                x = linear.linear(pointwise.gated_activation(linear.linear(x, up), "silu"), down)
            return x

        return step

    few, many = check(layers(3)), check(layers(9))
    assert many.stages == 4 * 9
    assert many.memory_bytes == few.memory_bytes
    assert check(rotary_in_torch).stages == 1
    with threads([0] * 6 + [1] * 5):
        check(layers(3))


def test_independent_products_share_a_phase_and_a_layer_needs_no_others():
    weights = [linear.pack(torch.randn(WIDTH, WIDTH) / 10) for _ in range(4)]

    def step(n):
        x = X[:n] + 1
        first = linear.linear(linear.linear(x, weights[0]).tanh(), weights[1])
        second = linear.linear(linear.linear(x, weights[2]).relu(), weights[3])
        return norm.rms_norm(first * second, WEIGHT, 1e-5)

    program = check(step)
    with threads([0] * 64, virtual=True):
        torch.testing.assert_close(program(1), step(1))
        team.take_phases()
        program(1)
        assert [phase.name for phase in team.take_phases()] == ["add", "matmul", "matmul"]


def by_hand(x, of=None):
    return x * ((x if of is None else of).pow(2).mean(-1, keepdim=True) + 1e-3).rsqrt()


def names(program):
    return [op.name for op in program.graph.ops]


def changed_before_it_is_scaled(n):
    x = X[:n] + 1
    scale = (x.pow(2).mean(-1, keepdim=True) + 1e-3).rsqrt()
    return x.mul_(2) * scale


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda n: WEIGHT * by_hand(X[:n].clone()).clone(), ["rms_norm"]),
        (lambda n: by_hand(X[:n].view(n, 3, 32)) * WEIGHT[:32], ["rms_norm"]),
        (lambda n: by_hand(X[:n]) * X[:n], ["rms_norm", "mul"]),
        (lambda n: by_hand(X[:1]) * 2 + X[:n], ["rms_norm", "mul", "add"]),
        (lambda n: by_hand(X[:n, :48], X[:n, 48:]), ["mul", "mean", "add", "rsqrt", "mul"]),
        (changed_before_it_is_scaled, ["add", "mul", "mean", "add", "rsqrt", "mul", "mul"]),
    ],
)
def test_a_norm_by_hand_becomes_one_op_and_its_look_alikes_do_not(step, expected):
    assert names(check(step)) == expected


@pytest.mark.parametrize("bits", [None, 8])
def test_products_finish_a_norm_that_only_they_read(bits, variant):
    wide, weight = torch.randn(MOST, 640) * torch.logspace(-3, 3, MOST)[:, None], torch.rand(640)
    dense = linear.pack(torch.randn(70, 640) / 30, bits)
    experts = linear.pack(torch.randn(5, 70, 640) / 30, bits)
    ids, bias = torch.randint(5, (MOST, 2)), torch.randn(70)

    def step(n, also_added=False):
        x = norm.rms_norm(wide[:n], weight, 1e-5)
        chosen = linear.grouped_linear(x[:, None].expand(n, 2, -1), ids[:n], experts)
        total = linear.linear(x, dense, bias)[:, None] + chosen
        return total + x[:, None, :70] if also_added else total

    assert "rms_norm" in names(replay.record(lambda n: step(n, also_added=True), MOST))
    program = replay.record(step, MOST)
    assert "rms_norm" not in names(program)
    whole = program(MOST).clone()
    # A value that lies between two codes may round the other way.
    torch.testing.assert_close(whole, step(MOST), rtol=0, atol=2e-3 if bits else 1e-5)
    with threads([0] * 64, virtual=True):
        for tokens in (1, 3, 16, MOST):
            assert torch.equal(program(tokens), whole[:tokens])


def test_a_chain_of_row_ops_works_in_one_place():
    program = check(lambda n: norm.rms_norm((X[:n] + 1).tanh() * 3, WEIGHT, 1e-5).relu() + 1)
    assert program.memory_bytes == 2 * X.nbytes  # The second holds the result.


def test_16_bit_steps_are_no_less_accurate_than_eager():
    x = torch.randn(MOST, WIDTH).bfloat16()

    def step(n, x=x):
        return ((x[:n] * 3.3 + 1).tanh() * x[:n] - 0.7) * 1.1

    exact = step(MOST, x.double())
    replayed = replay.record(step, MOST)(MOST)
    assert replayed.dtype == torch.bfloat16
    assert (replayed - exact).norm() < 0.7 * (step(MOST) - exact).norm()


SQUARE = linear.pack(torch.randn(WIDTH, WIDTH) / 10)
MOVES = [
    lambda a, b: a + b,
    lambda a, b: (a * b).tanh(),
    lambda a, b: a - b[:1],
    lambda a, b: a.mul_(0.5),
    lambda a, b: torch.cat((b[:, 40:], a[:, :40]), 1),
    lambda a, b: a.T.contiguous().T + b,
    lambda a, b: a.reshape(WIDTH, -1).T + b,
    lambda a, b: a.flip(0) + b,
    lambda a, b: linear.linear(a, SQUARE),
    lambda a, b: linear.linear(b, SQUARE).add_(a),
    lambda a, b: a - b.mean(-1, keepdim=True),
    lambda a, b: a.clone(),
    lambda a, b: a * (b.pow(2).mean(-1, keepdim=True) + 1e-3).rsqrt() * WEIGHT,
    lambda a, b: (a[:, :8].copy_(b[:, 8:16]), a)[1],
]


@examples(60)
@given(
    st.lists(st.tuples(st.sampled_from(MOVES), st.integers(0, 99), st.integers(0, 99)), max_size=12)
)
def test_random_graphs(moves):
    def step(n):
        values = [X[:n] + 1, X[:n] * 0.5]
        for move, a, b in moves:
            values.append(move(values[a % len(values)], values[b % len(values)]))
        return values[-1], values[len(values) // 2]

    check(step)
    with threads([0] * 9, virtual=True):
        check(step, counts=(1, 3))


def test_custom_ops_written_in_python_are_looked_into():
    @torch.library.custom_op("replay_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    assert not check(
        lambda n: twice(X[:n]), custom_ops=replay.CustomOps(python=("replay_test",))
    ).foreign_ops
    with pytest.raises(replay.Unrecordable, match="replay_test::twice"):
        replay.record(lambda n: twice(X[:n]), MOST)


STATE = [torch.zeros(WIDTH)]


def keeps_state(n):
    STATE[0] = STATE[0] + 1
    return X[:n] + STATE[0]


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda n: X[:n] * (2 if IDS[:n].max() > 30 else 1), "on the host"),
        (lambda n: X[:n] * IDS[:n].tolist()[0], "on the host"),
        (lambda n: X[:n] * float(X.numpy()[0, 0]), "on the host"),
        (lambda n: X[:n][X[:n] > 0], "on the host"),
        (lambda n: X[:n] + 1 if n < 100 else X[:n] - 1, "different ops"),
        (lambda n: X[:n] / n, "different ops"),
        (lambda n: X[:n] @ X[:n].T, "not a linear function"),
        (lambda n: X[: (n + 7) // 8] + 1, "not a linear function"),
        (lambda n: X[:n] * torch.tensor(float(n)), "values that change"),
        (keeps_state, "not the same one"),
    ],
)
def test_what_cannot_be_replayed_safely_is_refused(step, reason):
    with pytest.raises(replay.Unrecordable, match=reason):
        replay.record(step, MOST)


def test_bad_counts_and_indices_raise_and_leave_the_program_usable():
    IDS.zero_()
    program = replay.record(lambda n: F.embedding(IDS[:n], TABLE), MOST)
    for tokens in (0, MOST + 1):
        with pytest.raises(ValueError, match="1 to 300 tokens"):
            program(tokens)
    IDS[2] = 40
    with pytest.raises(ValueError, match="outside the table"):
        program(3)
    assert torch.equal(program(2), TABLE[[0, 0]])
    assert program(2) is program(2)


def test_profile_names_each_op():
    program = replay.record(lambda n: (X[:n] * 2).cumsum(0).tanh(), MOST)
    program.start_profile()
    program(50)
    seconds = program.stop_profile()
    assert set(seconds) == {"mul", "aten::cumsum", "tanh"}
    assert min(seconds.values()) > 0
