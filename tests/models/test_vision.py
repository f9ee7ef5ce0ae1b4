"""Vision-language models against transformers."""

import base64
import io
import math
import re
from fractions import Fraction
from functools import partial

import av
import numpy as np
import openai
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer
from vllm import SamplingParams

from cpu_backend.plugin.runner.features import MRoPE
from tests.engine.support import GPT2, engine, server
from tests.models import media, small
from tests.sweep.compare import Case

MARKS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
QWEN_PROMPT = f"Look: {''.join(MARKS[:3])} What is it?"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return make_qwen(tmp_path_factory.mktemp("qwen-vl"))


def make_qwen(folder, most_pixels=224 * 224, **tower):
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    tokenizer.add_tokens(MARKS, special_tokens=True)
    sizes = {"size": {"shortest_edge": 56 * 56, "longest_edge": most_pixels}}
    transformers.Qwen2_5_VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(**sizes),
        video_processor=transformers.Qwen2VLVideoProcessor(**sizes),
        tokenizer=tokenizer,
    ).save_pretrained(folder)
    rotary = {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [4, 6, 6]}
    text = small.small_config("qwen2_5_vl_text", vocab_size=len(tokenizer), rope_parameters=rotary)
    text.max_position_embeddings = max(512, most_pixels // 500)
    vision = {"depth": 2, "hidden_size": 64, "intermediate_size": 96, "num_heads": 2}
    vision |= {"out_hidden_size": text.hidden_size, "window_size": 56, "fullatt_block_indexes": [1]}
    vision |= tower
    names = [f"{kind}_token_id" for kind in ("vision_start", "image", "vision_end", "video")]
    ids = dict(zip(names, tokenizer.convert_tokens_to_ids(MARKS), strict=True))
    config = transformers.Qwen2_5_VLConfig(text_config=text.to_dict(), vision_config=vision, **ids)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    small.sharpen(model)
    model.save_pretrained(folder)
    return str(folder)


@torch.inference_mode()
def answer(llm, model, prompt, images, **processing):
    """The first image's answer, and the worst error over all."""
    prompts = [{"prompt": prompt, "multi_modal_data": {"image": image}} for image in images]
    results, errors = media.greedy(llm, prompts, 8), []
    reference = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(model)
    for result, image in zip(results, images, strict=True):
        inputs = processor(text=[prompt], images=[image], return_tensors="pt", **processing)
        assert inputs["input_ids"][0].tolist() == result.prompt_token_ids
        more = torch.tensor([result.outputs[0].token_ids[:-1]], dtype=torch.long)
        tails = {"input_ids": more, "attention_mask": more * 0 + 1, "mm_token_type_ids": more * 0}
        for name in tails.keys() & inputs.keys():
            inputs[name] = torch.cat((inputs[name], tails[name]), 1)
        errors.append(media.worst_error(result.outputs[0], reference(**inputs).logits))
    return results[0].outputs[0].text, max(errors)


def test_positions_in_three_dimensions_match_and_not_with_two_swapped(qwen, monkeypatch):
    images = [media.picture(), media.picture(84, 200)]
    options = {"max_num_batched_tokens": 24, "enable_prefix_caching": False}
    with engine(qwen, limit_mm_per_prompt={"video": 0}, **options) as llm:
        assert small.native_share(llm) > 0.9
        assert answer(llm, qwen, QWEN_PROMPT, images)[1] < small.TOLERANCE
        fill = MRoPE.before_forward

        def swapped(feature, *step):
            fill(feature, *step)
            feature._rope.positions[1:3] = feature._rope.positions[1:3].flip(0)

        monkeypatch.setattr(MRoPE, "before_forward", swapped)
        assert answer(llm, qwen, QWEN_PROMPT, images)[1] > 10 * small.TOLERANCE


def test_an_image_changes_no_bit_of_the_requests_beside_it(qwen):
    image = {"prompt": QWEN_PROMPT, "multi_modal_data": {"image": media.picture()}}
    # The first is decoding while the image is read, and moves the edges of the image's chunks.
    prompts = ["A short text of some tokens", image, "And another " * 9]
    options = {"max_num_batched_tokens": 24, "enable_prefix_caching": False}
    options |= {"dtype": "bfloat16", "quantization": "cpu_int8"}
    with engine(qwen, limit_mm_per_prompt={"video": 0}, **options) as llm:
        alone = [media.greedy(llm, [prompt], 8)[0].outputs[0].logprobs for prompt in prompts]
        assert [each.outputs[0].logprobs for each in media.greedy(llm, prompts, 8)] == alone


def video(fps):
    frames = np.stack([np.array(media.picture(56, 56))] * 8)
    facts = {"fps": fps, "duration": 8 / fps, "total_num_frames": 8, "do_sample_frames": False}
    clip = (frames, {**facts, "frames_indices": list(range(8)), "video_backend": "opencv"})
    prompt = f"{MARKS[0]}{MARKS[3]}{MARKS[2]} What happens?"
    kwargs = {"fps": fps}
    return {"prompt": prompt, "multi_modal_data": {"video": clip}, "mm_processor_kwargs": kwargs}


def test_media_that_the_model_cannot_take_fail_alone(qwen):
    params = SamplingParams(temperature=0, max_tokens=4)
    pictures = [
        {"prompt": QWEN_PROMPT, "multi_modal_data": {"image": media.picture(side, side)}}
        for side in (56, 112)
    ]
    with engine(qwen, enable_prefix_caching=False, max_num_batched_tokens=4096) as llm:
        alone = llm.generate([video(2), pictures[0]], params, use_tqdm=False)
        # The last needs positions past 2**31.
        slow = [video(1 / 86400), video(1e-6), video(1e-12)]
        *failed, beside = llm.generate([*slow, video(2)], params, use_tqdm=False)
        for result in failed:
            assert result.outputs[0].finish_reason == "error"
            assert "A video's positions grow with its duration" in result.outputs[0].stop_reason
        assert beside.outputs[0].token_ids == alone[0].outputs[0].token_ids

        def small_only(tower, arguments):
            assert len(arguments[0]) <= 16, "too many patches"

        llm.apply_model(lambda model: model.visual.register_forward_pre_hook(small_only))
        llm.llm_engine.reset_encoder_cache()
        for _ in range(2):  # The second time, the scheduler takes the picture for cached.
            beside, large = (each.outputs[0] for each in llm.generate(pictures, params))
            assert (large.finish_reason, list(large.token_ids)) == ("error", [])
            assert beside.token_ids == alone[1].outputs[0].token_ids


def test_a_picture_whose_tokens_see_each_other_is_not_cut(tmp_path):
    case = Case("Gemma3ForConditionalGeneration", tmp_path)
    with engine(case.folder, **case.options()) as llm:
        scheduler = llm.llm_engine.engine_core.engine_core.scheduler
        prompt = {"prompt": case.media.prompt, "multi_modal_data": {"image": case.items()[0]}}
        params = SamplingParams(temperature=0, max_tokens=1, logprobs=4)
        (alone,) = llm.generate(prompt, params)
        picture = alone.prompt_token_ids.index(case.reference.config.image_token_id)
        llm.reset_prefix_cache()
        # The step ends two tokens into the picture.
        filler = {"prompt_token_ids": [5] * (scheduler.max_num_scheduled_tokens - picture - 2)}
        _, beside = llm.generate([filler, prompt], params, priority=[0, 1])
    assert beside.outputs[0].logprobs == alone.outputs[0].logprobs


def recording(seconds_apart):
    """A real file of eight frames."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", "avi") as file:
        stream = file.add_stream("mpeg4", rate=Fraction(1, seconds_apart), width=56, height=56)
        for frame in [*(av.VideoFrame.from_image(media.picture(56, 56)) for _ in range(8)), None]:
            file.mux(stream.encode(frame))
    url = f"data:video/x-msvideo;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return [{"role": "user", "content": [{"type": "video_url", "video_url": {"url": url}}]}]


@pytest.mark.full
def test_a_server_refuses_a_video_of_a_frame_a_day(qwen, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ messages[0].content }} What happens?")
    flags = [f"--chat-template={template}", "--max-model-len=512"]
    with server(qwen, *flags) as running, running.client() as client:
        ask = partial(client.chat.completions.create, model=qwen, max_tokens=2)
        with pytest.raises(openai.BadRequestError, match="grow with its duration"):
            ask(messages=recording(86400))
        assert ask(messages=recording(1)).usage.completion_tokens == 2


def test_a_placeholder_with_no_embedding_fails_no_engine(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    text = small.small_config("qwen3", vocab_size=len(tokenizer))
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 28}, crop_size=28)
    extras = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    transformers.LlavaProcessor(images, tokenizer, 14, **extras).save_pretrained(tmp_path)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(image_size=28, patch_size=14, **sizes)
    text.architectures = ["Qwen3ForCausalLM"]
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=text.vocab_size
    )
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    # vLLM expects the names that published checkpoints have.
    weights = load_file(file := tmp_path / "model.safetensors")
    tower = re.compile(r"(?<=vision_tower\.)(?!vision_model)")
    save_file({tower.sub("vision_model.", name): t.clone() for name, t in weights.items()}, file)
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    # One allowed token makes the output repeat, so that drafts are found.
    options = {"allowed_token_ids": [64], "repetition_penalty": 1.1, "logprobs": 0}
    params = SamplingParams(prompt_logprobs=1, **options)
    with engine(str(tmp_path), speculative_config=ngram) as llm:
        with pytest.raises(Exception, match="out of vocabulary"):
            llm.generate({"prompt_token_ids": [64, text.vocab_size]})
        prompt = {"prompt": "a<image>", "multi_modal_data": {"image": media.picture()}}
        results = llm.generate([prompt, "a"], params, use_tqdm=False)
        llm.collective_rpc(lambda worker: worker.model_runner.forget_recording())
        without_drafts = llm.generate([prompt, "a"], params, use_tqdm=False)
    scores = [each.outputs[0].cumulative_logprob for each in (*results, *without_drafts)]
    assert scores[:2] == pytest.approx(scores[2:], abs=1e-2)
    assert abs(scores[0] - scores[1]) > 0.1
    assert results[0].prompt_logprobs[1][text.vocab_size].logprob == -math.inf


@pytest.mark.full
@pytest.mark.parametrize(("quantization", "limit"), [(None, small.TOLERANCE), ("cpu_int8", 0.3)])
def test_a_real_model(quantization, limit):
    prompt = "<|im_start|>User:<image>What color is the circle?<end_of_utterance>\nAssistant:"
    one_tile = {"do_image_splitting": False}
    options = {"dtype": "float32", "quantization": quantization, "mm_processor_kwargs": one_tile}
    with engine(media.SMOLVLM, **options) as llm:
        text, error = answer(llm, media.SMOLVLM, prompt, [media.picture()], **one_tile)
    assert "red" in text.lower()
    assert error < limit
