from tests.kernels.conftest import seeded, variant  # noqa: F401
