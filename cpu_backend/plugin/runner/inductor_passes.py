"""The graph passes of the torch.compile route. vLLM's own look for its GPU kernels."""

import torch
from vllm.compilation.passes.inductor_pass import InductorPass, get_pass_context
from vllm.config import VllmConfig


class UserPasses(InductorPass):
    """Runs only those that `--compilation-config` adds."""

    def __init__(self) -> None:
        self.passes: list[InductorPass] = []

    def configure(self, config: VllmConfig) -> None:
        """There is nothing to choose."""

    def add(self, graph_pass: InductorPass) -> None:
        self.passes.append(graph_pass)

    def __call__(self, graph: torch.fx.Graph) -> None:
        for graph_pass in self.passes:
            if graph_pass.is_applicable_for_range(get_pass_context().compile_range):
                graph_pass(graph)

    def uuid(self) -> str:
        passes = [graph_pass.uuid() for graph_pass in self.passes]
        return self.hash_dict({"passes": passes, "range": str(get_pass_context().compile_range)})
