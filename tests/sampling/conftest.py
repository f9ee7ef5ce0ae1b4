from collections.abc import Iterator

import pytest
import torch

from cpu_backend.kernels import library, team


@pytest.fixture(scope="module", params=library.usable_variants())
def variant(request: pytest.FixtureRequest) -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CPU_BACKEND_ISA", request.param)
        library.variant.cache_clear()
        yield
    library.variant.cache_clear()


@pytest.fixture
def threads(request: pytest.FixtureRequest) -> Iterator[None]:
    team.configure([0] * request.param)
    yield
    team.configure([0] * torch.get_num_threads())
