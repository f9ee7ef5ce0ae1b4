"""Builds one small model, and compares what vLLM and transformers make of it."""

import textwrap
import traceback

import numpy as np
import torch
from vllm import PoolingParams, SamplingParams
from vllm.config import PoolerConfig

from cpu_backend.errors import Refusal
from tests.engine.support import engine, token_prompts
from tests.models import media as samples
from tests.models import small
from tests.sweep import cases, processors, published
from tests.sweep.shrink import shrink
from tests.sweep.table import Outcome

# Ids that stand for media lie above these.
PROMPTS = token_prompts([1, 31, 150], vocab=256)
_TASKS = {
    "ForSequenceClassification": "classify",
    "ForTokenClassification": "token_classify",
    "BertForMaskedLM": "token_classify",
    "ForMaskedLM": "token_embed",
    "Model": "token_embed",
}


class Case:
    """A model with random weights in `folder`, and the same in transformers."""

    def __init__(self, name, folder):
        self.architecture, self.folder = name.partition(":")[0], str(folder)
        kind = cases.model_class(self.architecture)
        self.task = None if kind.can_generate() else _task_of(self.architecture, kind)
        self.media = None if self.task else processors.MEDIA.get(kind.config_class.model_type)
        settings = dict(published.VARIANTS.get(name, {}))
        if self.media:
            self.processor, ids = processors.build(kind.config_class.model_type, self.media)
            self.processor.save_pretrained(folder)
            settings |= ids | self.media.config
        else:
            processors.save_defaults(kind.config_class, folder)
        config = shrink(kind.config_class, settings)
        with torch.device("meta"):
            size = sum(each.numel() for each in kind(config).parameters())
        assert size < 2e8, f"it still has {size:.0e} parameters"
        torch.manual_seed(0)
        self.reference = kind._from_config(config, attn_implementation="eager").float().eval()
        self._sharpen()
        self.reference.save_pretrained(folder)
        self.reference.config.architectures = [self.architecture]
        self.reference.config.save_pretrained(folder)

    @torch.no_grad()
    def _sharpen(self):
        """Unit norms, zero biases, flat attention and flat logits would hide faults."""
        learned = dict(self.reference.named_parameters())
        routing = {k: v for k, v in self.reference.named_buffers() if k.endswith("bias")}
        for name, tensor in (learned | routing).items():
            if tensor.is_floating_point():
                noise = 0.9 * tensor.shape[-1] ** -0.5 if tensor.ndim in (2, 3) else 0.08
                tensor += torch.randn_like(tensor) * (
                    0.3 if "norm" in name.lower() else min(noise, 0.08)
                )
        # These layers' attention would be so sharp that float32 itself is off by 0.002.
        for layer in self.reference.modules():
            if getattr(layer, "scaling", None) == 1 and hasattr(layer, "q_norm"):
                layer.q_norm.weight *= layer.head_dim**-0.25
            if hasattr(layer, "sqk"):
                layer.sqk *= 0.25
        if self.reference.config.model_type in published.UNIT_EMBEDDINGS:
            table = self.reference.get_input_embeddings().weight
            table /= table.norm(dim=1, keepdim=True)
        if self.task:
            self.pooled(self._ended(PROMPTS[1]))
            return
        inputs = {"input_ids": torch.tensor(PROMPTS[1:2])}
        if self.reference.config.is_encoder_decoder:
            inputs = self._inputs(self.items()[0], [])
        for _ in range(6):
            if (spread := self.logits(inputs).std()) > small.LEAST_SPREAD:
                return
            self.reference.get_output_embeddings().weight *= 1.2 * small.LEAST_SPREAD / spread
        raise AssertionError("its logits stay flat")

    def options(self):
        overrides = published.VLLM_OVERRIDES.get(self.architecture, {})
        # Fewer requests than a warm-up has rows.
        options = {"hf_overrides": overrides, "dtype": "float32", "max_num_seqs": 3}
        config = self.reference.config
        if self.media:
            limits = {"image": 0, "video": 0, "audio": 0, self.media.modality: 1}
            options["limit_mm_per_prompt"] = limits
        elif config.get_text_config() is not config and self.task != "embed":
            options["language_model_only"] = True
        if self.task:
            pooler = PoolerConfig(task=self.task)
            return options | {"runner": "pooling", "pooler_config": pooler, "max_model_len": -1}
        if config.is_encoder_decoder:
            return options | {"max_model_len": 448}
        # Prompts are cut across steps, and the longest crosses blocks and windows.
        return options | {"max_num_batched_tokens": 96, "enable_prefix_caching": True}

    def items(self):
        if self.media.modality == "image":
            return [samples.picture(), samples.picture(84, 200)]
        noise = np.random.default_rng(0).normal(0, 0.1, samples.SAMPLE_RATE).astype(np.float32)
        return [noise, noise[:7000]]

    def logits(self, inputs):
        return self.reference(**inputs, use_cache=False).logits[0]

    def _ended(self, prompt):
        """The text tower of an image model reads a short text, and pools at its end token."""
        if self.task != "embed":
            return prompt
        return [*prompt[:60], self.reference.config.text_config.eos_token_id]

    def pooled(self, prompt):
        ids = torch.tensor([prompt])
        if self.task == "embed":
            return self.reference.get_text_features(input_ids=ids).pooler_output[0]
        if self.task == "token_embed":
            return self.reference.base_model(input_ids=ids).last_hidden_state[0]
        return self.reference(input_ids=ids).logits[0]

    def _inputs(self, item, generated):
        name = {"image": "images", "audio": "audio"}[self.media.modality]
        inputs = dict(self.processor(text=self.media.prompt, **{name: item}, return_tensors="pt"))
        more = torch.tensor([generated], dtype=torch.long)
        if self.reference.config.is_encoder_decoder:
            ids = torch.cat((inputs["labels"].view(1, -1), more), 1)
            return {"input_features": inputs["input_features"], "decoder_input_ids": ids}
        tails = {"input_ids": more, "attention_mask": more * 0 + 1}
        tails |= dict.fromkeys(("mm_token_type_ids", "token_type_ids"), more * 0)
        return inputs | {k: torch.cat((inputs[k], tails[k]), 1) for k in tails.keys() & inputs}

    @torch.inference_mode()
    def errors(self, llm):
        if self.task:
            prompts = [self._ended(prompt) for prompt in PROMPTS]
            inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
            params = PoolingParams(use_activation=False)
            results = llm.encode(inputs, params, pooling_task=self.task, use_tqdm=False)
            for prompt, result in zip(prompts, results, strict=True):
                yield (result.outputs.data - self.pooled(prompt)).abs().max()
            return
        # The second time, they come from the prefix cache.
        for prompts in () if self.reference.config.is_encoder_decoder else (PROMPTS, PROMPTS[1:]):
            for result in _generate(llm, [{"prompt_token_ids": prompt} for prompt in prompts]):
                ids = [*result.prompt_token_ids, *result.outputs[0].token_ids[:-1]]
                yield from _differences(result, self.logits({"input_ids": torch.tensor([ids])}))
        if self.media:
            items, kind = self.items(), self.media.modality
            data = [(each, samples.SAMPLE_RATE) if kind == "audio" else each for each in items]
            inputs = [{"prompt": self.media.prompt, "multi_modal_data": {kind: d}} for d in data]
            for item, result in zip(items, _generate(llm, inputs), strict=True):
                generated = list(result.outputs[0].token_ids[:-1])
                yield from _differences(result, self.logits(self._inputs(item, generated)))


def _task_of(architecture, kind):
    if hasattr(kind, "get_text_features"):
        return "embed"
    for ending, task in _TASKS.items():
        if architecture == ending or (
            architecture.endswith(ending) and ending != "BertForMaskedLM"
        ):
            return task
    raise AssertionError("the sweep has no reference for its task")


def _generate(llm, inputs):
    # No token that stands for media may be drawn, since the reference would look for its item.
    params = SamplingParams(
        temperature=0,
        max_tokens=6,
        ignore_eos=True,
        logprobs=4,
        allowed_token_ids=list(range(3, 256)),
    )
    return llm.generate(inputs, params, use_tqdm=False)


def _differences(result, logits):
    """The runners-up count too, since a sure token's log-probability is 0 whatever is wrong."""
    steps = result.outputs[0].logprobs
    assert len(steps) == 6, result.outputs[0].stop_reason
    for ours, theirs in zip(steps, logits[-len(steps) :].log_softmax(-1), strict=True):
        yield from (abs(each.logprob - theirs[token]) for token, each in ours.items())


def _brief(text):
    return textwrap.shorten(str(text).replace("|", "/"), 130, placeholder=" ...")


def compare(name, folder, compiled):
    torch.set_num_threads(1)
    try:
        case = Case(name, folder)
    except Exception as error:
        traceback.print_exc()
        return Outcome("not built", _brief(f"{type(error).__name__}: {error}"))
    route = {"compilation_config": {"backend": "inductor"}} if compiled else {}
    try:
        with engine(case.folder, **case.options(), **route) as llm:
            error, share = float(torch.stack([*case.errors(llm)]).max()), small.native_share(llm)
    except Refusal as refusal:
        traceback.print_exc()
        reason = str(refusal).replace(case.folder, "It").split("cannot run on cpu-backend. ")[-1]
        return Outcome("refused", _brief(reason.split(", which")[0].split(". ")[0]))
    except Exception as error:
        traceback.print_exc()
        return Outcome("CRASHES", _brief(f"{type(error).__name__}: {error}"))
    inputs = f"text and {case.media.modality}" if case.media else "text"
    verdict = "matches" if error < small.TOLERANCE else "WRONG"
    return Outcome(verdict, f"{error:.0e}", inputs, f"{share:.0%}" if share else "eager")
