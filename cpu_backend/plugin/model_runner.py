"""vLLM's standalone CPU runner, with its per-step work replaced."""

import random
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Any

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group, get_world_group
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.model_executor.models.interfaces import supports_lora
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.cpu.input_batch import BatchReqState, InputBatch, InputBuffers
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner
from vllm.v1.worker.cpu.states import CPURequestState

from cpu_backend.errors import Refusal
from cpu_backend.plugin import compilation, notes
from cpu_backend.plugin.compat.patching import override
from cpu_backend.plugin.kv_connector import ExampleConnector
from cpu_backend.plugin.ranks import sharing
from cpu_backend.plugin.runner import eager, failures, media, position_table
from cpu_backend.plugin.runner.batch import Batch
from cpu_backend.plugin.runner.overlap import Overlap, Scope
from cpu_backend.plugin.runner.prompt_logprobs import PromptScorer
from cpu_backend.plugin.runner.recording import Recording, record
from cpu_backend.plugin.runner.sampler import Sampler
from cpu_backend.plugin.runner.stand_in import ReplayedModel
from cpu_backend.plugin.runner.static import Inputs, StaticStep
from cpu_backend.plugin.speculation.draft_model import DraftModel
from cpu_backend.plugin.speculation.speculator import Speculator
from cpu_backend.plugin.stored.programs import StoredPrograms
from cpu_backend.replay import MIN_TOKENS, Unrecordable

# Drafts stop paying before a step has this many tokens, on all but the widest matrix units.
_MOST_VERIFIED = 64


class CPUModelRunner(StandaloneCPUModelRunner):
    """Prepares a batch, runs the model on it and samples.

    vLLM keeps loading, the KV cache and the request tables. Its own step prepares the inputs of
    models that are not plain, and runs whatever is not replayed.
    """

    execute_model_state: Any
    prompt_logprobs_worker: Any
    model: Any
    overlap: Overlap | None = None
    draft_model: DraftModel | None = None
    _speculator: Speculator | None = None
    _sampled: list[list[int]] | None = None
    _recording: Recording | None = None
    _position_limit: int | None = None
    # What execute_model leaves for sample_tokens: hidden states or, from a decode, logits.
    _hidden: torch.Tensor | None = None
    _logits: torch.Tensor | None = None

    def __init__(self, config: VllmConfig, device: torch.device) -> None:
        super().__init__(config, device)
        # Recording takes a few rows, however few the scheduler will use.
        self.max_num_reqs: int = max(self.max_num_reqs, MIN_TOKENS)
        self.max_num_tokens: int = max(self.max_num_tokens, MIN_TOKENS)
        verified = _MOST_VERIFIED if config.speculative_config else 0
        self.most_logits = min(max(self.max_num_reqs, verified), self.max_num_tokens)
        self.input_buffers = InputBuffers(self.max_num_reqs, self.max_num_tokens, device)
        # vLLM's embeddings would otherwise widen the ids in every step.
        self.input_buffers.input_ids = self.input_buffers.input_ids.long()
        self._seconds: defaultdict[str, float] = defaultdict(float)
        # The ranks of one replica must draw alike, and replicas must not. It outlasts a reload.
        seed, tensor_ranks = config.model_config.seed, get_tp_group()
        if tensor_ranks.world_size > 1:
            seed = sharing.from_everyone(seed, tensor_ranks.cpu_group)[0]
        self._seeds = random.Random(f"{seed}/{config.parallel_config.data_parallel_index}")
        self._errors: failures.Errors = {}
        """Of requests whose inputs could not be prepared in this step."""
        extras = (self.use_pp, self.is_pooling_model, self.lora_config, config.kv_transfer_config)
        self.is_plain = not any((*extras, self.supports_mm_inputs, self.model_config.uses_mrope))
        """Whether a step takes nothing but token ids, and gives nothing but the next ones."""

    def load_lora_model(self, model: Any, config: VllmConfig, device: torch.device) -> Any:
        from cpu_backend.plugin.lora.slots import AdapterSlots

        if not supports_lora(model):
            raise Refusal(f"vLLM has no LoRA for {type(model).__name__}. Remove --enable-lora.")
        self.lora_manager = AdapterSlots(config, device, model.embedding_modules)
        return self.lora_manager.create_lora_manager(model, config)

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        states = self.req_states
        override(states, "add_request", self._add_to_request_table)
        self.batch = Batch(states, self.input_buffers, self.block_tables)
        # The base class tells these two of each request that comes and goes.
        self.sampler = Sampler(self.vllm_config, states, self.batch, self._seeds)
        self.prompt_logprobs_worker = PromptScorer(
            states,
            self.batch,
            lambda hidden: self.model.compute_logits(hidden),  # A pooling model has none.
            normalize=self.model_config.logprobs_mode.endswith("logprobs"),
        )
        if (axes := getattr(self.model_state, "rope_state", None)) is not None:
            media.Positions(axes, self.model, states, self._errors).install()
        if has_kv_transfer_group() and isinstance(
            files := get_kv_transfer_group(), ExampleConnector
        ):
            files.identify(self.model)
        # Our kernels read a recurrent state from one block and write it to the next themselves.
        override(self.model_state, "preprocess_state", lambda *_: None)

    def _add_to_request_table(self, max_tokens: int, **request: Any) -> None:
        """vLLM keeps max_tokens as an int32, and lets `vllm.LLM` ask for any number."""
        limit = min(max_tokens, self.max_model_len)
        CPURequestState.add_request(self.req_states, max_tokens=limit, **request)

    @torch.inference_mode()
    def warm_up(self, stored: StoredPrograms | None, divided_cores: Scope) -> None:
        """Run a tiny step, so that a model we cannot run fails now, and record the steps."""
        if self.encoder_cache is not None:
            width = media.try_encoder(self)
            if not self.is_encoder_decoder:
                media.guard_encoder(self.model_state, width, self._errors)
        all_hidden, hidden = self._dummy_run(MIN_TOKENS)
        if self.pooling_runner is not None:
            self._dummy_pooler_run(all_hidden)
        elif hidden is not None:
            self.model.compute_logits(hidden)
        # That step left one token per row and no cache slots, so any part of it is valid too.
        if self.is_pooling_model or envs.VLLM_ALLOW_LONG_MAX_MODEL_LEN:
            self._find_position_limit()
        if not self.model_config.enforce_eager and not compilation.wanted(self.vllm_config):
            self._recording = record(self, stored)
        if notes.read(self.vllm_config).overlap:
            self.overlap = Overlap(self, self._recording is not None, divided_cores)
        if self.vllm_config.speculative_config:
            self._speculator = Speculator(self, self._verifying_step(), self.draft_model)

    def _find_position_limit(self) -> None:
        sizes, world = [self.max_model_len], get_world_group()
        with suppress(Unrecordable):
            step = StaticStep(self, Inputs.of(self))
            sizes += position_table.measure(self.model, step, self.input_buffers.positions)
        limit = min(sizes)
        if world.world_size > 1:
            limit = min(sharing.from_everyone(limit, world.cpu_group))
        if limit < self.max_model_len:
            self._position_limit = limit
            self.batch.cap_positions(limit)

    def _fail_bad_inputs(self, output: failures.StepOutput) -> None:
        if self._position_limit is not None:
            output.fail(position_table.overruns(self.batch, self._position_limit))
        if self._errors:
            output.fail(self._errors)

    def _verifying_step(self) -> Callable[[int], Any]:
        """From a token count to the logits of every token."""
        if (recording := self._recording) is not None:
            return recording.decode or (lambda n: self.model.compute_logits(recording.forward(n)))
        try:
            return StaticStep(self, Inputs.of(self)).logits
        except Unrecordable as reason:
            raise Refusal(
                f"Drafts cannot be verified, because {reason}. Remove --speculative-config."
            ) from None

    def forget_recording(self) -> None:
        """Steps run eagerly until the next warm-up."""
        if self.overlap is not None:
            self.overlap.close()
        self._recording = self.overlap = self._speculator = None

    @property
    def replays(self) -> bool:
        """Whether steps run none of the model's Python."""
        return self._recording is not None and self.is_plain

    def native_share(self) -> float:
        """Of the ops in a step."""
        recording = self._recording
        return (recording.decode or recording.forward).native_share if recording else 0.0

    def execute_model(
        self, step: SchedulerOutput, intermediate_tensors: Any = None, **dummy_run: Any
    ) -> Any:
        tokens, rows = step.total_num_scheduled_tokens, len(step.num_scheduled_tokens)
        recording = None if dummy_run else self._recording
        splits = self.overlap is not None and not dummy_run and self.overlap.splits(tokens, rows)
        if not splits and (recording is None or not self.is_plain):
            return self._step_through_vllm(recording, step, intermediate_tensors, **dummy_run)

        if step.finished_req_ids or step.preempted_req_ids:
            self.finish_requests(step)
        if step.scheduled_new_reqs:
            self.add_requests(step)
        self.update_requests(step)
        if not tokens:
            return EMPTY_MODEL_RUNNER_OUTPUT
        self.batch.fill(step.num_scheduled_tokens, step.scheduled_spec_decode_tokens)

        if self.overlap is not None and splits:
            self._hidden = self.overlap(tokens, rows)
        elif recording is not None:
            all_picked = tokens == len(self.batch.picks) <= self.most_logits
            if recording.decode and all_picked and not self.prompt_logprobs_worker.jobs:
                self._logits = recording.decode(tokens)
            else:
                self._hidden = recording.forward(tokens)
        return None

    def _step_through_vllm(self, recording: Recording | None, *args: Any, **kwargs: Any) -> Any:
        model, started = self.model, perf_counter()
        self._errors.clear()
        if recording is not None:
            self.model = ReplayedModel(self, self.batch, recording.forward)
        try:
            return super().execute_model(*args, **kwargs)
        finally:
            self.model = model
            if recording is None:
                self._seconds["eager forward"] += perf_counter() - started

    def sample_tokens(self, grammar: GrammarOutput | None) -> ModelRunnerOutput | None:
        if not self.is_last_pp_rank:
            return super().sample_tokens(grammar)
        hidden, logits, eager_step = self._hidden, self._logits, self.execute_model_state
        self._hidden = self._logits = self.execute_model_state = None
        if eager_step is not None:
            hidden = eager_step.hidden_states
        if hidden is not None:
            logits = self._last_logits(hidden)
        if logits is None:
            return None  # execute_model failed, and the engine has its error.

        started = perf_counter()
        output = self.sampler(logits, grammar)
        if self.pp_handler is not None:
            eager.share_tokens(self.pp_handler, output.sampled_token_ids, eager_step.input_batch)
        if hidden is not None and self.prompt_logprobs_worker.jobs:
            self.prompt_logprobs_worker(hidden, output)
        self._fail_bad_inputs(output)
        if eager_step is not None:
            output.kv_connector_output = self.kv_connector.post_forward(eager_step.finished_req_ids)
        self._seconds["sampling"] += perf_counter() - started
        self._sampled = output.sampled_token_ids
        return output

    def pool(self) -> ModelRunnerOutput | None:
        output = super().pool()
        if output is not None and output.pooler_output is not None:
            output = failures.check_pooled(output)
            self._fail_bad_inputs(output)
        return output

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        """The engine calls this once the step's tokens are on their way to the users."""
        sampled, self._sampled, started = self._sampled, None, perf_counter()
        if self._speculator is None or sampled is None:
            return None
        drafts = self._speculator.propose(sampled)
        self._seconds["drafting"] += perf_counter() - started
        return drafts

    @torch.inference_mode()
    def _last_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        started = perf_counter()
        logits = self.model.compute_logits(hidden[self.batch.picked()])
        self._seconds["eager head"] += perf_counter() - started
        return logits

    def start_op_profile(self) -> None:
        self._seconds.clear()
        if self._recording is not None:
            self._recording.start_profile()

    def stop_op_profile(self) -> dict[str, float]:
        """Seconds since start_op_profile() in each replayed op, and in what is not replayed."""
        replayed = self._recording.stop_profile() if self._recording is not None else {}
        return {**replayed, **self._seconds}

    def shutdown(self) -> None:
        # These hold the weights and the KV cache.
        self.forget_recording()
        self._hidden = self._logits = self.prompt_logprobs_worker = self.draft_model = None
        super().shutdown()

    # The base class's eager step calls the methods below. Its own need vLLM's CPU kernels.

    def prepare_inputs(self, step: SchedulerOutput, state: BatchReqState) -> InputBatch:
        if self.vllm_config.kv_transfer_config:
            # The scheduler drops a token that was drawn from blocks which failed to load.
            cached = step.scheduled_cached_reqs
            for request_id, outputs in zip(cached.req_ids, cached.num_output_tokens, strict=True):
                seat = self.req_states.req_id_to_index[request_id]
                self.batch.truncate(seat, int(self.req_states.prompt_len_np[seat]) + outputs)
        counts = {each: step.num_scheduled_tokens[each] for each in state.req_ids}
        self.batch.fill(counts, step.scheduled_spec_decode_tokens)
        return eager.describe(state, self.input_buffers)

    def prepare_attn(self, batch: InputBatch) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
        tables = self.block_tables
        block_tables = tuple(table[: batch.num_reqs] for table in tables.input_block_tables)
        return block_tables, tables.slot_mappings[:, : batch.num_tokens]

    def postprocess_sampled(
        self, idx_mapping: torch.Tensor, sampled_tokens: torch.Tensor, **_: torch.Tensor
    ) -> None:
        """Take in the tokens that the last pipeline rank sampled. A seat of -1 has none."""
        for seat, (token,) in zip(idx_mapping.tolist(), sampled_tokens.tolist(), strict=True):
            if seat >= 0:
                self.batch.append(seat, token)
