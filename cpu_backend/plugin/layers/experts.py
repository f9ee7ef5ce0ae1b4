"""Mixtures of experts on our kernels."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from cpu_backend.errors import Refusal
from cpu_backend.kernels import experts, linear, pointwise

Activation = Callable[[torch.Tensor], torch.Tensor]


class PackedExpertsMethod(UnquantizedFusedMoEMethod):
    """vLLM's weights and loaders, without its choice among kernels that the wheel lacks."""

    is_monolithic = False
    maybe_roundup_sizes = FusedMoEMethodBase.maybe_roundup_sizes

    def __init__(self, moe: Any) -> None:
        FusedMoEMethodBase.__init__(self, moe)
        self.packs: list[Callable[[], None]] = []

    def process_weights_after_loading(self, layer: Any) -> None:
        self._activate = _activation(layer)
        for pack in self.packs:
            pack()

    def apply(
        self, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: Any, **_: Any
    ) -> torch.Tensor:
        inputs = x[:, None].expand(-1, topk_ids.shape[1], -1)
        if layer.apply_router_weight_on_input:
            inputs = (inputs * topk_weights[..., None]).to(x.dtype)
            topk_weights = torch.zeros_like(topk_weights) + 1
        biases = [getattr(layer, name, None) for name in ("w13_bias", "w2_bias")]
        inner = linear.grouped_linear(inputs, topk_ids, layer.w13_weight.packed, biases[0])
        inner = self._activate(inner)
        results = linear.grouped_linear(inner, topk_ids, layer.w2_weight.packed, biases[1])
        return experts.mix(results, topk_weights)


@cache
def register() -> None:
    CustomOp.register_oot(PackedExpertsMethod, name=UnquantizedFusedMoEMethod.__name__)


def bind(module: Any) -> None:
    """Move a layer's router to our kernel. A model's own routing function stays in PyTorch."""
    router: Any = getattr(module, "router", None)
    if type(router) is not CPURouter:
        return
    if router.custom_routing_function is not None and not router.use_grouped_topk:
        return
    if router.scoring_func not in ("softmax", "sigmoid"):
        raise _refusal(f"{router.scoring_func} scores")
    router._compute_routing = partial(_route, router)


def _route(router: Any, hidden: Any, logits: torch.Tensor, *_: Any, **__: Any) -> Any:
    grouped = router.use_grouped_topk
    return experts.route(
        logits,
        router.top_k,
        router.renormalize,
        sigmoid=router.scoring_func == "sigmoid",
        bias=router.e_score_correction_bias,
        groups=router.num_expert_group if grouped else 1,
        groups_kept=router.topk_group if grouped else 1,
        scale=float(router.routed_scaling_factor),
    )


def _activation(layer: Any) -> Activation:
    name = layer.activation.value
    if name == "swigluoai":
        settings = (layer.swiglu_alpha or 1.702, layer.swiglu_limit or 7.0)
        return partial(_interleaved_swiglu, *settings)
    kind = name.removesuffix("_no_mul")
    if kind not in pointwise.ACTIVATIONS or layer.swiglu_limit or layer.swiglu_alpha:
        raise _refusal(f"the activation {name}" + " with a limit" * bool(layer.swiglu_limit))
    return partial(pointwise.gated_activation if kind == name else pointwise.activation, kind=kind)


def _interleaved_swiglu(alpha: float, limit: float, x: torch.Tensor) -> torch.Tensor:
    gate, up = x[..., ::2].clamp(max=limit), x[..., 1::2].clamp(-limit, limit)
    return gate * torch.sigmoid(gate * alpha) * (up + 1)


def _refusal(what: str) -> Refusal:
    return Refusal(
        f"This model's experts use {what}, which cpu-backend has no kernel for. Choose another "
        "model."
    )
