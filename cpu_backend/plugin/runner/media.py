"""What vLLM's step leaves to us for models that take images or sound."""

from functools import partial
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding
from vllm.multimodal.encoder_budget import MultiModalBudget
from vllm.v1.worker.cpu.rope import RopeState
from vllm.v1.worker.cpu.states import CPURequestState

from cpu_backend.kernels import native
from cpu_backend.plugin.compat.patching import override
from cpu_backend.plugin.runner.failures import Errors, invalid

logger = init_logger(f"vllm.{__name__}")


class Positions:
    """Keeps M-RoPE positions inside the rotary table. A video's count its seconds, not its tokens.

    A request that would leave the table fails, and runs its one step at position 0.
    """

    def __init__(
        self, state: RopeState, model: torch.nn.Module, requests: CPURequestState, errors: Errors
    ) -> None:
        self._state, self._requests, self._errors = state, requests, errors
        self._store = partial(RopeState.update_prefill_positions, state)
        tables = (each for each in model.modules() if isinstance(each, MRotaryEmbedding))
        self._limit = min((len(each.cos_sin_cache) for each in tables), default=2**31 - 1)

    def install(self) -> None:
        override(self._state, "init_prefill_positions", self._compute)
        override(self._state, "update_prefill_positions", self._check_and_store)
        override(self._state, "prepare_positions", partial(fill_positions, self._state))

    def _compute(self, seat: int, model: Any, tokens: list[int], mm_features: list[Any]) -> None:
        try:
            positions, delta = model.get_mrope_input_positions(tokens, mm_features)
        except Exception as error:
            logger.exception("The positions of a request's media cannot be worked out")
            self._refuse(seat, f"The model cannot place this request's media: {error}")
        else:
            self._check_and_store(seat, positions, delta)

    def _check_and_store(self, seat: int, positions: torch.Tensor, delta: int) -> None:
        longest = min(int(self._requests.max_seq_len[seat]), self._requests.max_model_len)
        first, last = int(positions.min()), max(int(positions.max()), longest - 1 + int(delta))
        if first < 0 or last >= self._limit:
            self._refuse(
                seat,
                f"This request needs positions {first} to {last}, but the model has 0 to "
                f"{self._limit - 1}. A video's positions grow with its duration: send a shorter "
                "one, correct its fps, or lower max_tokens.",
            )
        else:
            self._store(seat, positions, delta)

    def _refuse(self, seat: int, message: str) -> None:
        self._errors[self._requests.index_to_req_id[seat]] = invalid(message)
        self._store(seat, torch.zeros(self._state.num_dims, self._requests.max_model_len), 0)


def fill_positions(
    state: Any,
    seats: torch.Tensor,
    query_starts: torch.Tensor,
    prompt_lengths: torch.Tensor,
    computed: torch.Tensor,
) -> None:
    """The positions of a batch in several dimensions (M-RoPE), for vLLM's RopeState.

    The model worked out those of the prompt. Later tokens count on from its largest.
    """
    target, starts = state.positions.numpy(), query_starts.tolist()
    for row, seat in enumerate(seats.tolist()):
        first, start, stop = int(computed[seat]), starts[row], starts[row + 1]
        known = min(max(int(prompt_lengths[seat]) - first, 0), stop - start)
        target[:, start : start + known] = state.read_prefill_positions(seat, first + known)[
            :, first:
        ].numpy()
        offset = first - start + int(state.prefill_delta[seat])
        target[:, start + known : stop] = range(start + known + offset, stop + offset)


def try_encoder(runner: Any) -> int:
    """Take one item through the encoder, so that one we cannot run fails at start-up.

    Our kernels are left out, since the largest item would take minutes. Returns the width of the
    encoder's embeddings.
    """
    if not runner.model_config.multimodal_config.skip_mm_profiling:
        budget = MultiModalBudget(runner.vllm_config, runner.mm_registry, enable_cache=False)
        if items := budget.get_dummy_encoder_profile_inputs(max_items_per_batch=1):
            with native.diverted(lambda op: None):
                return runner.model_state.encoder_runner.execute_mm_encoder(items)[0].shape[-1]
    return runner.model_config.get_inputs_embeds_size()


def guard_encoder(state: Any, width: int, errors: Errors) -> None:
    """From now on, an item that the encoder cannot take fails its request, and not the engine."""
    encode, cache = partial(type(state).execute_mm_encoder, state), state.encoder_cache

    def encode_alone(request_id: str, index: int) -> None:
        item = cache.mm_features[request_id][index]
        try:
            encode({request_id: [index]})
        except Exception as error:
            logger.exception("The encoder cannot take an item of request %s", request_id)
            errors[request_id] = invalid(f"The model cannot encode this {item.modality}: {error}")
            # The scheduler counts the item as cached. NaN fails any request that reads it.
            shape = (item.mm_position.get_num_embeds(), width)
            cache.encoder_outputs[item.identifier] = torch.full(shape, torch.nan, dtype=state.dtype)

    def encode_together(scheduled: dict[str, list[int]]) -> None:
        try:
            encode(scheduled)
        except Exception:
            for request_id, indices in scheduled.items():
                for index in indices:
                    encode_alone(request_id, index)

    override(state, "execute_mm_encoder", encode_together)
