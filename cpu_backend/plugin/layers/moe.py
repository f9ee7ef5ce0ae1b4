"""Mixtures of experts on our kernels."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial

import torch
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, RoutedExperts
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.fused_moe.router.zero_expert_router import ZeroExpertRouter
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from cpu_backend.errors import Refusal
from cpu_backend.kernels import linear, moe, pointwise

Weights = Iterable[tuple[str, torch.Tensor]]
Activation = Callable[[torch.Tensor], torch.Tensor]
Adapters = Callable[[str, torch.Tensor, torch.Tensor, torch.Tensor], None]
"""Given "w13" or "w2", that product's result, its input and the experts, adds LoRA's part."""


class PackedMoEMethod(UnquantizedFusedMoEMethod):
    """vLLM's weights and loaders, without its choice among kernels that the wheel lacks."""

    is_monolithic = False
    adapters: Adapters | None = None
    maybe_roundup_sizes = FusedMoEMethodBase.maybe_roundup_sizes

    def __init__(self, moe: FusedMoEConfig) -> None:
        FusedMoEMethodBase.__init__(self, moe)
        self.packs: list[Callable[[], None]] = []

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        for pack in self.packs:
            pack()

    def apply(
        self,
        layer: RoutedExperts,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        **_: object,
    ) -> torch.Tensor:
        inputs = x[:, None].expand(-1, topk_ids.shape[1], -1)
        if layer.apply_router_weight_on_input:
            inputs = (inputs * topk_weights[..., None]).to(x.dtype)
            topk_weights = torch.zeros_like(topk_weights) + 1
        inner = self._activate(self._multiply(layer, "w13", inputs, topk_ids))
        return moe.mix(self._multiply(layer, "w2", inner, topk_ids), topk_weights)

    def _multiply(
        self, layer: RoutedExperts, name: str, x: torch.Tensor, ids: torch.Tensor
    ) -> torch.Tensor:
        weights, bias = getattr(layer, f"{name}_weight"), getattr(layer, f"{name}_bias", None)
        result = linear.grouped_linear(x, ids, weights.packed, bias)
        if self.adapters is not None:
            self.adapters(name, result, x, ids)
        return result


@cache
def register() -> None:
    CustomOp.register_oot(PackedMoEMethod, name=UnquantizedFusedMoEMethod.__name__)


def adapt(module: torch.nn.Module) -> None:
    """Choose the experts' activation, and refuse what has no kernel."""
    if isinstance(module, RoutedExperts) and isinstance(module.quant_method, PackedMoEMethod):
        module.quant_method._activate = _activation(module)
        module.load_weights = partial(_load_with_bias, module, module.load_weights)
    router: CPURouter = getattr(module, "router", None)
    is_standard = type(router) is CPURouter and not _is_custom(router)
    if is_standard and router.scoring_func not in ("softmax", "sigmoid"):
        raise _refusal(f"{router.scoring_func} scores")
    if isinstance(router, ZeroExpertRouter) and router.zero_expert_type != "identity":
        raise _refusal(f"zero-computation experts of the type {router.zero_expert_type}")


def _load_with_bias(
    layer: RoutedExperts, load: Callable[[Weights], Iterable[str]], weights: Weights
) -> Iterator[str]:
    """vLLM drops a router's bias that a checkpoint keeps among the experts, as Laguna's does."""
    for name, tensor in weights:
        if name == "e_score_correction_bias" and layer.e_score_correction_bias is not None:
            default_weight_loader(layer.e_score_correction_bias, tensor)
            yield name
        else:
            yield from load([(name, tensor)])


def bind(module: torch.nn.Module) -> None:
    """Move a layer's router to our kernel. Most routing functions of models stay in PyTorch."""
    router: CPURouter = getattr(module, "router", None)
    if isinstance(router, ZeroExpertRouter):
        router._compute_routing = partial(_route_past_experts, router)
    if type(router) is not CPURouter:
        return
    owner = getattr(router.custom_routing_function, "__self__", None)
    if not _is_custom(router):
        router._compute_routing = partial(_route, router)
    elif owner is not None and hasattr(owner, "per_expert_scale"):
        owner.scale_column = owner.per_expert_scale.detach().float()[:, None]
        router._compute_routing = partial(_route_and_scale, router.top_k, owner.scale_column)


def _is_custom(router: CPURouter) -> bool:
    return router.custom_routing_function is not None and not router.use_grouped_topk


def _route_and_scale(
    count: int,
    scales: torch.Tensor,
    hidden: torch.Tensor,
    logits: torch.Tensor,
    *_: object,
    **__: object,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The softmax of the best experts, times a learned scale for each."""
    weights, ids = moe.route(logits, count, renormalize=True)
    return weights * scales.index_select(0, ids.flatten()).view(ids.shape), ids


def _route_past_experts(
    router: ZeroExpertRouter, hidden: torch.Tensor, logits: torch.Tensor, *_: object, **__: object
) -> tuple[torch.Tensor, torch.Tensor]:
    """Choices past the last real expert pass their input on, and vLLM adds that to the result."""
    weights, ids = moe.route(
        logits,
        router.top_k,
        router.renormalize,
        sigmoid=router.scoring_func == "sigmoid",
        bias=router.e_score_correction_bias,
        scale=float(router.routed_scaling_factor),
    )
    is_real = ids < router.num_logical_experts
    passed = (weights * ~is_real).sum(-1, keepdim=True)
    router._zero_expert_output = (hidden * passed).to(hidden.dtype)
    return weights * is_real, ids * is_real


def _route(
    router: CPURouter, hidden: torch.Tensor, logits: torch.Tensor, *_: object, **__: object
) -> tuple[torch.Tensor, torch.Tensor]:
    grouped = router.use_grouped_topk
    return moe.route(
        logits,
        router.top_k,
        router.renormalize,
        sigmoid=router.scoring_func == "sigmoid",
        bias=router.e_score_correction_bias,
        groups=router.num_expert_group if grouped else 1,
        groups_kept=router.topk_group if grouped else 1,
        scale=float(router.routed_scaling_factor),
    )


def _activation(layer: RoutedExperts) -> Activation:
    name = layer.activation.value
    if name == "swigluoai":
        alpha, limit = layer.swiglu_alpha or 1.702, layer.swiglu_limit or 7.0
        return partial(moe.clamped_gate, alpha=alpha, limit=limit)
    kind = name.removesuffix("_no_mul")
    if kind not in pointwise.ACTIVATIONS or layer.swiglu_limit or layer.swiglu_alpha:
        raise _refusal(f"the activation {name}" + " with a limit" * bool(layer.swiglu_limit))
    return partial(pointwise.gated_activation if kind == name else pointwise.activation, kind=kind)


def _refusal(what: str) -> Refusal:
    return Refusal(
        f"This model's experts use {what}, which cpu-backend has no kernel for. Choose another "
        "model."
    )
