"""The scope in which a worker makes its process groups."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from vllm.config import ParallelConfig

from cpu_backend.plugin.compat import patches
from cpu_backend.plugin.distributed import loopback


@contextmanager
def connecting_ranks(parallel: ParallelConfig, rendezvous: str) -> Iterator[None]:
    with ExitStack() as scopes:
        scopes.enter_context(patches.applied(patches.PROCESS_GROUPS))
        if loopback.on_one_host(parallel.nnodes, rendezvous):
            scopes.enter_context(loopback.gloo(parallel.world_size))
            if not parallel.use_ray:  # Under Ray, the first rank has made its store already.
                scopes.enter_context(patches.applied(patches.LOOPBACK_RENDEZVOUS))
        yield
