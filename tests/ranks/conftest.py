import os

import pytest

from tests.engine.support import GPT2
from tests.models import small

CPUS = os.sched_getaffinity(0)


def pytest_runtest_setup():
    if len(CPUS) < 2:
        pytest.skip("two ranks need two CPUs")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return small.small_model(tmp_path_factory.mktemp("model"), "qwen3")


@pytest.fixture(scope="session")
def worded_model(tmp_path_factory):
    """With a tokenizer, which a server's log-probabilities need."""
    from transformers import AutoTokenizer

    folder = small.small_model(tmp_path_factory.mktemp("worded"), "qwen3")
    AutoTokenizer.from_pretrained(GPT2).save_pretrained(folder)
    return folder
