import os

import pytest

from tests.models import small

CPUS = os.sched_getaffinity(0)


def pytest_runtest_setup():
    if len(CPUS) < 2:
        pytest.skip("two ranks need two CPUs")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return small.small_model(tmp_path_factory.mktemp("model"), "qwen3")
