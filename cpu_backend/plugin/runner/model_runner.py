"""The model runner: one step for every kind of model."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from time import perf_counter

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.models.interfaces import SupportsLoRA
from vllm.sequence import IntermediateTensors
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from cpu_backend.kernels import team
from cpu_backend.plugin.artifacts.graphs import GraphArtifacts
from cpu_backend.plugin.artifacts.weights import WeightArtifacts
from cpu_backend.plugin.config import plugin_config
from cpu_backend.plugin.prefix_cache.disk import DiskCache
from cpu_backend.plugin.prefix_cache.opening import caches_by_group, open_disk_cache
from cpu_backend.plugin.runner import features, inductor
from cpu_backend.plugin.runner.attn_metadata import AttentionLayout
from cpu_backend.plugin.runner.buffers import BatchBuffers
from cpu_backend.plugin.runner.cache_pages import CachePages
from cpu_backend.plugin.runner.failures import StepOutput
from cpu_backend.plugin.runner.input_batch import InputBatch, RequestStates
from cpu_backend.plugin.runner.model_graph import ModelGraph
from cpu_backend.plugin.runner.ubatch import Scope, UBatchGraph
from cpu_backend.plugin.sample.prompt_logprobs import PromptLogprobsWorker
from cpu_backend.plugin.sample.sampler import Sampler
from cpu_backend.plugin.spec_decode import drafting
from cpu_backend.plugin.spec_decode.drafter import Drafter, Target
from cpu_backend.plugin.spec_decode.proposer import Proposer

# The head takes at least so many tokens at once, which keeps it compute-bound on prompt logprobs
# and covers the drafts that pay on all but the widest matrix units.
_LEAST_HEAD_ROWS = 64
_NOTHING_SCHEDULED = SchedulerOutput.make_empty()


class CPUModelRunner(StandaloneCPUModelRunner):
    """vLLM's base class keeps the request tables and the KV cache. Its own step is never called."""

    drafter: Drafter | None = None
    cache_pages: CachePages | None = None
    disk_cache: DiskCache | None = None
    _proposer: Proposer | None = None
    _scheduled: SchedulerOutput | None = None
    """Set from a successful execute_model() until sample_tokens()."""
    _sampled: list[list[int]] | None = None
    _step_began = _step_seconds = 0.0

    def execute_model(
        self, scheduled: SchedulerOutput, received: IntermediateTensors | None = None
    ) -> ModelRunnerOutput | IntermediateTensors | None:
        self._update_states(scheduled)
        if not scheduled.total_num_scheduled_tokens:
            self._save_blocks()
            return self.kv_connector.no_forward(scheduled)
        self._step_began = perf_counter()
        batch = self.input_batch.fill(scheduled, received)
        for feature in self.features:
            feature.before_forward(batch, scheduled)
        to_send = self.graph.backbone(batch.num_tokens, batch.needs_python)
        self.steps["eager" if batch.needs_python else self.step_mode()] += 1
        for feature in self.features:
            feature.after_forward(batch)
        self._scheduled = scheduled
        return to_send

    def sample_tokens(self, grammar: GrammarOutput | None) -> StepOutput | None:
        batch, scheduled, self._scheduled = self.input_batch, self._scheduled, None
        if scheduled is None:
            return None  # execute_model failed, and the engine has its error.
        output = StepOutput(req_ids=batch.req_ids)
        if self._samples:
            self._sample(self._logits(batch.logits_indices), grammar, output)
        for feature in self.features:
            feature.after_sample(batch, scheduled, output)
        if batch.errors:
            output.fail(batch.errors)
        self._step_seconds = perf_counter() - self._step_began
        if self.drafter is None:  # Or else it has yet to write its part of them.
            self._save_blocks()
        return output

    def pool(self) -> StepOutput | None:
        return self.sample_tokens(None)

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        """The engine calls this once the step's tokens are on their way to the users."""
        sampled, self._sampled, started = self._sampled, None, perf_counter()
        drafts = None
        if self._proposer is not None and sampled is not None:
            drafts = self._proposer.propose(sampled, self._step_seconds)
            self._seconds["drafting"] += perf_counter() - started
        self._save_blocks()
        return drafts

    def _save_blocks(self) -> None:
        if self.disk_cache is not None:
            self.disk_cache.after_step()

    def step_mode(self) -> str:
        return "replayed" if self.graph.replays_backbone() else self._unrecorded_mode

    def _update_states(self, scheduled: SchedulerOutput) -> None:
        self.input_batch.errors.clear()
        if self.disk_cache is not None and scheduled.kv_connector_metadata:
            self.disk_cache.before_step(scheduled.kv_connector_metadata)
        if self.cache_pages is not None:
            self.cache_pages.claim(scheduled)
        if scheduled.finished_req_ids or scheduled.preempted_req_ids:
            self.finish_requests(scheduled)
        if scheduled.scheduled_new_reqs:
            self.add_requests(scheduled)
        cached = scheduled.scheduled_cached_reqs
        changes_blocks = scheduled.new_block_ids_to_zero or scheduled.kv_cache_block_copies
        if changes_blocks or any(cached.new_block_ids):
            self.update_requests(scheduled)
        else:  # Most decode steps. vLLM's method calls NumPy, which is slow with cold caches.
            self.input_batch.set_num_computed(cached.req_ids, cached.num_computed_tokens)
        for feature in self.features:
            feature.update_states(self.input_batch, scheduled)

    def _logits(self, indices: Sequence[int]) -> torch.Tensor:
        """Of these tokens of the batch. The result is valid until the next call."""
        limit = self.graph.max_logits
        if len(indices) > limit:
            starts = range(0, len(indices), limit)
            return torch.cat([self._logits(indices[i : i + limit]).clone() for i in starts])
        for feature in self.features:
            feature.before_head(indices)
        return self.graph.head(indices)

    def _run_for_drafter(self, graph: ModelGraph) -> torch.Tensor:
        batch = self.input_batch
        for feature in self.features:
            feature.before_forward(batch, _NOTHING_SCHEDULED)
        graph.backbone(batch.num_tokens)
        for feature in self.features:
            feature.before_head(batch.logits_indices)
        return graph.head(batch.logits_indices)

    def _sample(
        self, logits: torch.Tensor, grammar: GrammarOutput | None, output: StepOutput
    ) -> None:
        started = perf_counter()
        self.sampler(logits, grammar, output)
        self._seconds["sampling"] += perf_counter() - started
        if self.prompt_logprobs_worker.prompts:
            self.prompt_logprobs_worker(output)
        self._sampled = output.sampled_token_ids

    # What follows runs at start-up and at shutdown.

    def __init__(self, config: VllmConfig, divided_cores: Scope) -> None:
        super().__init__(config, torch.device("cpu"))
        self.req_states = RequestStates(
            self.max_num_reqs, self.max_model_len, self.max_num_tokens, self.vocab_size
        )
        self._unrecorded_mode = "compiled" if inductor.wanted(config) else "eager"
        self.steps = dict.fromkeys(("replayed", "eager", self._unrecorded_mode), 0)
        self._divided_cores = divided_cores
        self._samples = self.is_last_pp_rank and not self.is_pooling_model
        self._seconds: defaultdict[str, float] = defaultdict(float)

    def load_lora_model(
        self, model: SupportsLoRA, config: VllmConfig, device: torch.device
    ) -> torch.nn.Module:
        from cpu_backend.plugin.lora.slots import AdapterSlots

        self.lora_manager = AdapterSlots.on(model, config)
        return model

    def initialize_kv_cache(self, kv_cache_config: KVCacheConfig, **options: object) -> None:
        super().initialize_kv_cache(kv_cache_config, **options)
        if team.spans_nodes() and self.kv_caches:
            self.cache_pages = CachePages(self.kv_cache_config, self.kv_caches)
        config, tables = self.vllm_config, self.block_tables
        max_logits = max(self.max_num_reqs, _LEAST_HEAD_ROWS)
        widths = [table.shape[1] for table in tables.block_tables]
        buffers = BatchBuffers.allocate(self.max_num_tokens, self.max_num_reqs, max_logits, widths)
        self.input_batch = batch = InputBatch(self.req_states, tables, buffers)
        layout = AttentionLayout(config, self.model_state, self.kv_cache_config, self.attn_groups)
        self.graph: ModelGraph
        if plugin_config.read(config).overlap:
            self.graph = UBatchGraph(self.model, layout, batch, self._divided_cores)
        else:
            metadata = layout.static_metadata(buffers)
            self.graph = ModelGraph(self.model, config, buffers, metadata, self._samples)
        self.features = list(self._features(layout))
        # The base class tells these two of each request that comes and goes.
        self.sampler = Sampler(config, batch)
        self.prompt_logprobs_worker = PromptLogprobsWorker(config, batch, self._logits)

    def _features(self, layout: AttentionLayout) -> Iterator[features.Feature]:
        """What this model and configuration add to the step, in the order in which it must run."""
        graph, state, batch = self.graph, self.model_state, self.input_batch
        lora = features.LoRA(self.lora_manager, self.lora_state) if self.lora_config else None
        if lora is not None:
            yield lora
        if layout.rearranging_backend() or self.vllm_config.kv_transfer_config:
            yield features.BuiltMetadata(graph, layout)
        if layout.cross_attention_layers():
            yield features.EncoderDecoder(graph, layout)
        elif self.encoder_cache is not None:
            yield features.Media(graph, layout)
        if self.model_config.enable_prompt_embeds and self.is_first_pp_rank:
            yield features.PromptEmbeds(graph)
        if getattr(state, "rope_state", None) is not None:
            yield features.MRoPE(graph, state, batch)
        if features.TokenTypes.is_needed(graph, state):
            yield features.TokenTypes(graph, state)
        if self.vllm_config.speculative_config and self.kv_cache_config.has_mamba_layers:
            yield features.DraftStates(graph, self.kv_cache_config)
        if self.pp_handler is not None:
            yield features.Pipeline(graph, self.pp_handler, self.intermediate_tensors)
        if self.pooling_runner is not None:
            yield features.Pooling(graph, self.pooling_runner, lora)
        if self.is_pooling_model or envs.VLLM_ALLOW_LONG_MAX_MODEL_LEN:
            yield features.PositionTable(graph, batch)
        if self.vllm_config.kv_transfer_config:
            yield features.KVTransfer(graph, self.kv_connector)

    @torch.inference_mode()
    def warm_up(self, weights: WeightArtifacts) -> None:
        """Try each part of the step, so that what cannot run fails now, and record the graph."""
        config = self.vllm_config
        drafting.prepare_target(self.model, config)
        self.graph.warm_up()
        for feature in self.features:
            feature.warm_up()
        if not self.model_config.enforce_eager and not inductor.wanted(config):
            self.graph.record(GraphArtifacts.beside(weights))

    @torch.inference_mode()
    def start_drafting(self, weights: WeightArtifacts) -> None:
        if not drafting.is_exact_or_asked_for(self.graph):
            return
        cache = (self.block_tables, self.kv_cache_config)
        target = Target(self.graph, weights, self.input_batch, *cache, self._run_for_drafter)
        self.drafter = drafting.load_drafter(target)
        rooms = (
            each.room_after for each in self.features if isinstance(each, features.DraftStates)
        )
        self._proposer = Proposer(target, self.sampler, self.drafter, next(rooms, None))

    def keep_prefixes_on_disk(self, cpus: Collection[int]) -> None:
        config, models = self.vllm_config, [self.model]
        groups = caches_by_group(config, self.kv_cache_config)
        if self.drafter is not None and (own := self.drafter.prefix_state()):
            models.append(own.model)
            groups[own.group] += own.caches
        self.disk_cache = open_disk_cache(config, models, groups, self.step_mode(), cpus)
        if self.disk_cache is not None and (count := self.disk_cache.expected_blocks()):
            # On a VM, the first touch of a block can take ten times as long as reading it back.
            pages = self.cache_pages or CachePages(self.kv_cache_config, self.kv_caches)
            pages.claim_blocks(set(range(count + 1)))  # vLLM keeps block 0 for padding.

    def close_disk_cache(self) -> None:
        if self.disk_cache is not None:
            self.disk_cache.close()
        self.disk_cache = None

    def stop_drafting(self) -> None:
        self._proposer = None

    def drafter_report(self) -> dict[str, object]:
        return drafting.report(self.vllm_config, self._proposer is not None, self.drafter)

    def forget_recording(self) -> None:
        """Steps run eagerly, and without drafts, until the next warm-up."""
        self.graph.forget_recording()
        self.stop_drafting()

    def start_op_profile(self) -> None:
        self._seconds.clear()
        self.graph.start_profile()

    def stop_op_profile(self) -> dict[str, float]:
        """Seconds since start_op_profile() in each replayed op, and in what is not replayed."""
        return {**self.graph.stop_profile(), **self._seconds}

    def shutdown(self) -> None:
        self.close_disk_cache()
        if hasattr(self, "graph"):  # These hold the weights and the KV cache.
            self.forget_recording()
            del self.graph
        self.features, self.drafter, self.cache_pages = [], None, None
        super().shutdown()
