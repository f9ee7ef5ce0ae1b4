from tests.kernels.support import variant  # noqa: F401
