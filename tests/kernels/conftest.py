import pytest
import torch

from tests.kernels.support import variant  # noqa: F401


@pytest.fixture(autouse=True)
def seeded():
    """A test's random data does not depend on which tests ran before it."""
    torch.manual_seed(0)
