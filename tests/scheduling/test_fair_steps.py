"""Who gets which step, in a real engine whose clock counts tokens."""

import contextlib
import inspect
import itertools
import random
from types import SimpleNamespace

import pytest
from vllm import PoolingParams, SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.v1.core.sched.scheduler import Scheduler

from cpu_backend.plugin.fairness import scheduler as fair
from cpu_backend.plugin.prefix_cache.scheduler import DiskCacheScheduler
from tests.engine.support import engine, generate, tiny_model, token_prompts
from tests.models import small
from tests.models.adapters import make_adapter
from tests.spec_decode.support import OFF

STEP, TOKENS_A_SECOND = 512, 240
IN_A_GAP = 48
OPTIONS = {"skip_tokenizer_init": True, "max_model_len": 4200, "max_num_batched_tokens": STEP}
_NUMBERS = itertools.count()


class Steps:
    """Drives an engine, and notes the tokens that each request gets."""

    def __init__(self, llm, monkeypatch):
        self.engine, self.now, self.finished = llm.llm_engine, 1.0, []
        self.scheduler = self.engine.engine_core.engine_core.scheduler
        self.tokens, self.names = {}, {}
        schedule = self.scheduler.schedule

        def timed(*args):
            step = schedule(*args)
            self.tokens = {self.names[k]: n for k, n in step.num_scheduled_tokens.items()}
            self.now += step.total_num_scheduled_tokens / TOKENS_A_SECOND
            return step

        clock = SimpleNamespace(perf_counter=lambda: self.now, monotonic=fair.time.monotonic)
        monkeypatch.setattr(fair, "time", clock)
        monkeypatch.setattr(self.scheduler, "schedule", timed)

    def add(self, name, tokens, outputs=1, priority=0, start=(), params=None, lora=None, **more):
        prompt = [*start, *random.Random(next(_NUMBERS)).choices(range(3, 500), k=tokens)]
        params = params or SamplingParams(max_tokens=outputs, ignore_eos=True, **more)
        own = self.engine.add_request(
            name, {"prompt_token_ids": prompt}, params, priority=priority, lora_request=lora
        )
        self.names[own] = name

    def step(self):
        self.finished += [each.request_id for each in self.engine.step() if each.finished]
        return self.tokens

    def until(self, name, most=400):
        """The steps up to the request's end."""
        steps = []
        while name not in self.finished:
            steps.append(self.step())
            assert len(steps) <= most, f"{name} starves"
        return steps

    def until_decoding(self, name):
        while self.step().get(name) != 1:
            pass

    def end(self):
        self.engine.abort_request(list(self.names.values()))
        while self.scheduler.has_requests():
            self.engine.step()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), "qwen3", max_position_embeddings=8192)


@contextlib.contextmanager
def driven(llm):
    with pytest.MonkeyPatch.context() as monkeypatch:
        steps = Steps(llm, monkeypatch)
        yield steps
        steps.end()


class TestDefaults:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, model):
        with engine(model, OFF, **OPTIONS, max_num_seqs=64) as running:
            yield running

    @pytest.fixture
    def steps(self, llm):
        with driven(llm) as each:
            yield each

    def test_alone_a_prompt_gets_whole_steps(self, steps):
        steps.add("long", 4096)
        assert steps.until("long") == [{"long": STEP}] * 8

    def test_a_short_request_is_answered_by_the_next_step_which_is_short(self, steps):
        steps.add("long", 4096)
        steps.step()
        steps.add("short", 8)
        assert steps.until("short") == [{"short": 8, "long": IN_A_GAP - 8}]
        assert steps.step() == {"long": STEP}

    def test_a_stream_gets_every_step_and_each_takes_one_gap(self, steps):
        steps.add("stream", 8, outputs=500)
        steps.step()
        steps.add("long", 2000)
        _, *middle, _ = steps.until("long")
        assert middle == [{"stream": 1, "long": IN_A_GAP - 1}] * len(middle) and len(middle) > 30

    def test_an_answer_that_is_sent_whole_allows_longer_steps(self, steps):
        steps.add("whole", 8, outputs=500, output_kind=RequestOutputKind.FINAL_ONLY)
        steps.add("long", 2000)
        assert steps.until("long")[2] == {"whole": 1, "long": 4 * IN_A_GAP - 1}

    def test_an_urgent_chat_passes_a_batch(self, steps):
        for number in range(60):
            steps.add(f"batch{number}", 50, outputs=20, priority=1)
        steps.step()
        steps.add("chat", 60)
        assert len(steps.until("chat")) == 1

    def test_priority_outranks_length(self, steps):
        steps.add("short", 8, priority=1)
        steps.add("urgent", 1000)
        steps.until("short")
        assert steps.finished == ["urgent", "short"]

    @pytest.mark.parametrize(("priority", "most"), [(0, 60), (-1, 700)])
    def test_a_flood_starves_nobody(self, steps, priority, most):
        steps.add("old", 300)
        for count in itertools.count():
            for number in range(2):
                steps.add(f"{count}.{number}", 40, priority=priority)
            if "old" in steps.step() and "old" in steps.finished:
                break
            assert count < most

    def test_a_shared_start_is_computed_once(self, steps):
        (start,) = token_prompts([2048])
        steps.add("first", 1000, start=start)
        taken = [steps.step(), steps.step()]
        steps.add("second", 10, start=start)
        taken += steps.until("second") + steps.until("first")
        assert sum(sum(step.values()) for step in taken) == 2048 + 1000 + 10
        assert steps.finished == ["second", "first"]


@pytest.mark.parametrize("limit", [{"max_num_seqs": 4}, {"num_gpu_blocks_override": 9}])
def test_an_urgent_request_takes_the_place_of_another(model, limit):
    with (
        engine(model, OFF, **OPTIONS | {"max_model_len": 256}, **limit) as llm,
        driven(llm) as steps,
    ):
        for number in range(8):
            steps.add(f"batch{number}", 34, outputs=25, priority=1)
        while len(steps.scheduler.running) < 4:
            steps.step()
        steps.add("equal", 8, priority=1)
        assert "equal" not in steps.step()
        steps.add("chat", 40)
        assert len(steps.until("chat")) == 1
        for name in ("equal", *(f"batch{number}" for number in range(8))):
            steps.until(name)


def test_an_urgent_prompt_gets_room_in_a_step_that_decodes_fill(model):
    options = OPTIONS | {"max_num_batched_tokens": 32, "max_num_seqs": 32}
    with engine(model, OFF, **options) as llm, driven(llm) as steps:
        for number in range(31):
            steps.add(f"batch{number}", 1, outputs=50, priority=1)
        steps.step()
        steps.add("chat", 16)
        assert len(steps.until("chat")) == 1


def test_nobody_is_preempted_in_vain_and_a_large_job_lets_a_chat_pass(model):
    options = OPTIONS | {"max_model_len": 256, "num_gpu_blocks_override": 11}
    (start,) = token_prompts([128])
    with engine(model, OFF, **options, block_size=32) as llm, driven(llm) as steps:
        steps.add("job", 1, outputs=120, priority=1, start=start)
        steps.until_decoding("job")
        steps.add("large", 250, priority=1)
        for number in range(6):
            steps.add(f"chat{number}", 40, start=start)
            assert len(steps.until(f"chat{number}")) <= 2
            steps.add(f"small{number}", 8, priority=1)
            steps.step()
        assert [each.num_preemptions for each in steps.scheduler.running] == [0]
        steps.until("large")


@pytest.mark.full
def test_one_adapter_does_not_keep_its_slot_for_ever(model, tmp_path):
    busy, other = (make_adapter(model, tmp_path / str(n), n, ["q_proj"]) for n in (1, 2))
    with engine(model, OFF, **OPTIONS, enable_lora=True) as llm, driven(llm) as steps:
        for count in range(40):
            steps.add(f"busy{count}", 8, outputs=10, lora=busy)
            if count == 3:
                steps.add("other", 8, lora=other)
            steps.step()
        assert "other" in steps.finished


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"enable_chunked_prefill": False},
        pytest.param({"enable_lora": True}, marks=pytest.mark.full),
        pytest.param({"long_prefill_token_threshold": 20}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_in_a_crowded_engine_every_request_ends(model, tmp_path, options):
    luck, starts, adapters = random.Random(0), [[], *token_prompts([64, 128])], [None]
    if "enable_lora" in options:
        adapters += (make_adapter(model, tmp_path / str(n), n, ["q_proj"]) for n in (1, 2))
    limits = {"max_model_len": 400, "num_gpu_blocks_override": 16, "max_num_seqs": 4}
    env = {"CPU_BACKEND_PREFIX_CACHE_SIZE": "1MiB", "CPU_BACKEND_CACHE_DIR": str(tmp_path)}
    with engine(model, env, **OPTIONS | limits, **options) as llm, driven(llm) as steps:
        idle = 0
        while len(steps.finished) < 300:
            if len(steps.names) < 300 and luck.random() < 0.2:
                sizes = (luck.choice([1, 30, 200]), luck.choice([1, 5, 60]), luck.randrange(3))
                more = {"start": luck.choice(starts), "lora": luck.choice(adapters)}
                steps.add(str(len(steps.names)), *sizes, **more)
            idle = 0 if steps.step() or not steps.scheduler.requests else idle + 1
            assert idle < 3


@pytest.mark.parametrize(
    ("ours", "name"),
    [
        (fair.FairScheduler, "_enqueue_waiting_request"),
        (fair.FairScheduler, "_preempt_request"),
        (fair.FairScheduler, "_mamba_block_aligned_split"),
        *itertools.product(
            (fair.FairScheduler, DiskCacheScheduler),
            ("_free_request", "_handle_blocked_waiting_request"),
        ),
    ],
)
def test_vllm_still_calls_what_we_override(ours, name):
    assert name in vars(ours) and f"self.{name}(" in inspect.getsource(Scheduler)


def test_texts_that_are_not_cut(worded_model):
    options = {"runner": "pooling", "enable_chunked_prefill": False, "max_num_batched_tokens": 512}
    with engine(worded_model, **options) as llm, driven(llm) as steps:
        params = PoolingParams(task="embed")
        for number in range(6):
            steps.add(f"document{number}", 510, params=params)
        steps.step()
        steps.add("query", 8, params=params)
        assert len(steps.until("query")) == 1
        for count in range(20):
            steps.add(f"query{count}", 8, params=params)
            steps.step()
        assert "document5" in steps.finished


def test_a_recurrent_model_advances_by_less_than_a_block(tmp_path):
    model = small.small_model(tmp_path, "qwen3_next")
    options = {**small.OPTIONS, "max_num_batched_tokens": STEP, "block_size": 128}
    (prompt,) = token_prompts([400])
    with engine(model, OFF, **options) as llm:
        with driven(llm) as steps:
            steps.add("stream", 8, outputs=400)
            steps.step()
            steps.add("long", 0, start=prompt)
            assert max(step["long"] for step in steps.until("long")) < 128
        from_its_states = generate(llm, [prompt])
        llm.reset_prefix_cache()
        assert generate(llm, [prompt]) == from_its_states


def test_unseeded_answers_follow_the_engines_seed_in_any_order_of_admission(model):
    prompts = [{"prompt_token_ids": each} for each in token_prompts([300, 5, 100, 5])]
    params, answers = SamplingParams(max_tokens=8, ignore_eos=True), []
    for priorities in ([0, 0, 0, 0], [0, 3, 2, 1]):
        with engine(model, OFF, **OPTIONS) as llm:
            results = llm.generate(prompts, params, priority=priorities, use_tqdm=False)
            answers.append([list(each.outputs[0].token_ids) for each in results])
    assert answers[0] == answers[1]
