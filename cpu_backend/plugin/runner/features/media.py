"""Images, video and sound: runs their encoders, and gives the model embeddings in place of ids."""

import torch
from vllm.logger import init_logger
from vllm.model_executor.models.interfaces import SupportsMultiModal, requires_raw_input_tokens
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.cpu.model_states.interface import ModelState

from cpu_backend.kernels import native
from cpu_backend.plugin.compat.cuda_stubs import cuda_stubs
from cpu_backend.plugin.runner.attn_metadata import AttentionLayout
from cpu_backend.plugin.runner.failures import Errors, invalid
from cpu_backend.plugin.runner.features.feature import Feature
from cpu_backend.plugin.runner.input_batch import InputBatch
from cpu_backend.plugin.runner.model_graph import ModelGraph

logger = init_logger(f"vllm.{__name__}")

# vLLM's DeepStack models keep further embeddings in static buffers, which a recording reads too.
# Their forward() clears the buffers if this count is set, so after a replay we must.
_DEEPSTACK_COUNT, _DEEPSTACK_CLEAR = (
    "deepstack_input_embeds_num_tokens",
    "_clear_deepstack_input_embeds",
)


class Media(Feature):
    """A step without media embeds its tokens natively. The backbone is replayed in every step."""

    def __init__(self, graph: ModelGraph, layout: AttentionLayout) -> None:
        self._graph, self._layout, self._state = graph, layout, layout.model_state
        self._cache, self._encoder = self._state.encoder_cache, self._state.encoder_runner
        self._embed_text = graph.add_stage("embedding", self._embed_ids)
        self._had_media = False
        graph.inputs["inputs_embeds"] = lambda num_tokens: self._encoder.inputs_embeds[:num_tokens]
        if not requires_raw_input_tokens(graph.model):
            graph.inputs["input_ids"] = lambda _: None
        self._ahead: torch.Tensor | None = None
        if graph.config.model_config.is_mm_prefix_lm:  # The tokens of an image see each other.
            self._ahead = torch.zeros(graph.max_tokens, dtype=torch.int32)
            for metadata in graph.attn_metadata.values():
                metadata.ahead = self._ahead

    def warm_up(self) -> None:
        self._width = try_encoder(self._state)
        self._recorded_attributes = _attributes(self._graph.model)

    def update_states(self, batch: InputBatch, scheduled: SchedulerOutput) -> None:
        update_encoder_cache(self._state, scheduled)

    def before_forward(self, batch: InputBatch, scheduled: SchedulerOutput) -> None:
        self._had_media = bool(scheduled.scheduled_encoder_inputs) or self._holds_media(batch)
        if self._had_media:
            self._embed_media(batch, scheduled.scheduled_encoder_inputs)
        else:
            self._embed_text(batch.num_tokens)

    def after_forward(self, batch: InputBatch) -> None:
        if not self._had_media:
            return
        with torch.inference_mode():
            if self._ahead is not None:
                self._ahead.zero_()
            if clear := getattr(self._graph.model, _DEEPSTACK_CLEAR, None):
                clear(batch.num_tokens)

    def _embed_ids(self, num_tokens: int) -> None:
        embeddings = self._graph.model.embed_input_ids(self._graph.buffers.input_ids[:num_tokens])
        self._encoder.inputs_embeds[:num_tokens].copy_(embeddings)

    def _holds_media(self, batch: InputBatch) -> bool:
        for row, req_id in enumerate(batch.req_ids):
            for item in self._cache.mm_features.get(req_id, ()):
                place, positions = item.mm_position, batch.span(row)[1]
                if place.offset < positions.stop and positions.start < place.offset + place.length:
                    return True
        return self._encoder.is_realtime

    @torch.inference_mode()
    @cuda_stubs()
    def _embed_media(self, batch: InputBatch, to_encode: dict[str, list[int]]) -> None:
        self._encode(to_encode, batch.errors)
        self._state.prepare_inputs_embeds({}, batch.to_vllm(), batch.states)
        if self._ahead is not None:
            for metadata in self._layout.build_metadata(batch).values():
                if metadata.ahead is not None:
                    self._ahead[: batch.num_tokens] = metadata.ahead
        # A model may leave something for its forward() in an attribute, which no recording reads.
        now, recorded = _attributes(self._graph.model), self._recorded_attributes
        batch.needs_python = any(value is not recorded.get(key) for key, value in now.items())

    def _encode(self, to_encode: dict[str, list[int]], errors: Errors) -> None:
        """One item at a time, which bounds the memory and keeps each independent of the others."""
        for req_id, indices in to_encode.items():
            for index in indices:
                self._encode_alone(req_id, index, errors)

    def _encode_alone(self, req_id: str, index: int, errors: Errors) -> None:
        """An item that the encoder cannot take fails its request, and not the engine."""
        item = self._cache.mm_features[req_id][index]
        if item.modality == "prompt_embeds" and item.data is not None:  # It needs no encoder.
            self._cache.encoder_outputs[item.identifier] = item.data["embedding"].data
            return
        try:
            self._state.execute_mm_encoder({req_id: [index]})
        except Exception as error:
            logger.exception("The encoder cannot take an item of request %s", req_id)
            errors[req_id] = invalid(f"The model cannot encode this {item.modality}: {error}")
            # The scheduler counts the item as cached. NaN fails any request that reads it.
            shape = (item.mm_position.get_num_embeds(), self._width)
            spoiled = torch.full(shape, torch.nan, dtype=self._state.dtype)
            self._cache.encoder_outputs[item.identifier] = spoiled


def update_encoder_cache(state: ModelState, scheduled: SchedulerOutput) -> None:
    for mm_hash in scheduled.free_encoder_mm_hashes:
        state.encoder_cache.free_encoder_cache(mm_hash)
    for req_id, updates in scheduled.encoder_input_updates.items():
        state.encoder_cache.update_encoder_inputs(req_id, updates)


def try_encoder(state: ModelState) -> int:
    """Take one item through the encoder, so that one we cannot run fails at start-up.

    Our kernels are left out, since the largest item would take minutes. Returns the width of the
    encoder's embeddings.
    """
    if not state.model_config.multimodal_config.skip_mm_profiling:
        budget = MultiModalBudget(state.vllm_config, MULTIMODAL_REGISTRY, enable_cache=False)
        if items := budget.get_dummy_encoder_profile_inputs(max_items_per_batch=1):
            with native.diverted(lambda op: None):
                return state.encoder_runner.execute_mm_encoder(items)[0].shape[-1]
    return state.model_config.get_inputs_embeds_size()


def _attributes(model: SupportsMultiModal) -> dict[tuple[str, str], object]:
    """The Python attributes of the model and of its direct parts."""
    parts = [("", model), *model.named_children()]
    return {
        (path, name): value
        for path, part in parts
        for name, value in (vars(part) | part._buffers).items()
        if name != _DEEPSTACK_COUNT
    }
