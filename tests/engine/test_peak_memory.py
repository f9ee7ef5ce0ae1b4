"""A server under full load, against what `cpu-backend plan` said of it."""

import base64
import io
import json
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import soundfile
from PIL import Image

from cpu_backend.plugin.config.memory_plan import MemoryPlan
from tests.engine.support import SMOL, engine, server, token_prompts
from tests.engine.test_loading import resident_bytes
from tests.models import media
from tests.models.test_vision import QWEN_PROMPT, make_qwen

pytestmark = pytest.mark.full
CACHE = 128 * 2**20
STREAMS = 32


def complete(client, model, number):
    prompt = token_prompts([100 + number], vocab=40_000 + number)[0]
    options = {"max_tokens": 8, "logprobs": 5, "frequency_penalty": 0.1}
    client.completions.create(model=model, prompt=prompt, **options)


def embed(client, model, number):
    client.embeddings.create(model=model, input=token_prompts([250] * 8, vocab=20_000 + number))


def describe(client, model, number):
    file = io.BytesIO()
    Image.frombytes("RGB", (512, 512), random.Random(number).randbytes(3 * 512**2)).save(
        file, "PNG"
    )
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    client.chat.completions.create(model=model, messages=messages, max_tokens=2)


def transcribe(client, model, number):
    file = io.BytesIO()
    sound = np.random.default_rng(number).normal(0, 0.1, 25 * media.SAMPLE_RATE)
    soundfile.write(file, sound, media.SAMPLE_RATE, format="WAV")
    extra = {"max_completion_tokens": 8}
    client.audio.transcriptions.create(
        model=model, file=("a.wav", file.getvalue()), language="en", extra_body=extra
    )


@contextmanager
def watching_peak(process):
    """Pages that the processes share count once."""
    samples, done = [], threading.Event()

    def watch():
        while not done.wait(0.1):
            with suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                samples.append(sum(each.memory_full_info().pss for each in family))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


ONE_TILE = '--mm-processor-kwargs={"do_image_splitting": false}'


@pytest.mark.parametrize(
    ("model", "flags", "request_of"),
    [
        (SMOL, ["--max-model-len=1024"], complete),
        (
            "ibm-granite/granite-3.1-1b-a400m-instruct",
            ["--max-model-len=1024", "--quantization=cpu_int4"],
            complete,
        ),
        (media.MINILM, [], embed),
        (media.WHISPER, [], transcribe),
        (
            media.SMOLVLM,
            ["--max-model-len=2048", "--mm-processor-cache-gb=0.05", ONE_TILE],
            describe,
        ),
    ],
    ids=["dense", "experts", "embedder", "speech", "40 pictures"],
)
def test_the_peak_is_within_the_plan_and_near_it(model, flags, request_of):
    flags = [*flags, f"--kv-cache-memory-bytes={CACHE}", f"--max-num-seqs={STREAMS}"]
    command = [sys.executable, "-m", "cpu_backend.cli", "plan", model, "--json", *flags]
    plan = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["model"]
    planned = (
        plan["weights_bytes"] + plan["working_bytes"] + CACHE * bool(plan["kv_bytes_per_request"])
    )
    with (
        server(model, *flags) as running,
        running.client() as client,
        watching_peak(psutil.Process(running.process.pid)) as samples,
        ThreadPoolExecutor(STREAMS) as pool,
    ):
        list(pool.map(lambda number: request_of(client, model, number), range(40)))
    print(f"{model}: {max(samples) / 2**20:.0f} MiB of {planned / 2**20:.0f} planned")
    assert 0.7 * planned < max(samples) <= planned


def test_a_large_picture_stays_within_the_encoders_share(tmp_path):
    widths = {"hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "window_size": 112}
    model = make_qwen(tmp_path, 1920 * 1080, **widths)
    options = {"limit_mm_per_prompt": {"video": 0}, "mm_processor_cache_gb": 0, "dtype": "bfloat16"}
    with engine(model, max_model_len=4096, **options) as llm:
        planned = MemoryPlan.read(llm.llm_engine.vllm_config).demand.media
        Path("/proc/self/clear_refs").write_text("5")  # This resets the high-water mark.
        idle = resident_bytes("VmRSS")
        picture = {"image": media.picture(1920, 1080)}
        media.greedy(llm, [{"prompt": QWEN_PROMPT, "multi_modal_data": picture}], 1)
        growth = resident_bytes("VmHWM") - idle
    print(f"{growth / 2**20:.0f} MiB of {planned / 2**20:.0f} planned")
    assert 100 * 2**20 < growth <= planned
