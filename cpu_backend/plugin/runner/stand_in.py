"""Replay inside vLLM's own step, for models whose inputs that step prepares."""

from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.forward_context import get_forward_context
from vllm.sequence import IntermediateTensors

from cpu_backend.plugin.runner.batch import Batch
from cpu_backend.replay import Program


class ReplayedModel:
    """Stands in for the runner's model. vLLM has filled the static buffers when it is called."""

    def __init__(self, runner: Any, batch: Batch, program: Program) -> None:
        self._model, self._batch, self._program = runner.model, batch, program
        self._encoder_cache = None if runner.is_encoder_decoder else runner.encoder_cache
        self._pools = runner.is_pooling_model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, **inputs: Any) -> Any:
        # What a model does with media or token types is not in the recording. Those steps are
        # long, so Python's share of them is small.
        if inputs.get("encoder_outputs") or "token_type_ids" in inputs or self._has_media():
            return self._model(**inputs)
        result = self._replay(inputs["positions"].shape[-1])
        if isinstance(result, dict):
            return IntermediateTensors(dict(result))
        return result.clone() if self._pools else result  # A pooler may keep it.

    def _has_media(self) -> bool:
        if self._encoder_cache is None:
            return False
        for row, request in enumerate(self._batch.request_ids):
            _, positions = self._batch.span(row)
            for feature in self._encoder_cache.mm_features.get(request, ()):
                place = feature.mm_position
                if place.offset < positions.stop and positions.start < place.offset + place.length:
                    return True
        return False

    def _replay(self, tokens: int) -> Any:
        """A KV connector expects a call before and after each layer, and gets them all at once."""
        if not has_kv_transfer_group():
            return self._program(tokens)
        connector, context = get_kv_transfer_group(), get_forward_context()
        for name in context.attn_metadata:
            connector.wait_for_layer_load(name)
        result = self._program(tokens)
        for name, metadata in context.attn_metadata.items():
            connector.save_kv_layer(name, context.no_compile_layers[name].kv_cache, metadata)
        return result
