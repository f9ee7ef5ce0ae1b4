"""Tokenizers and processors for the families that are swept with images or sound."""

from dataclasses import dataclass, field

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers


@dataclass(frozen=True)
class Media:
    prompt: str
    marks: dict[str, str]
    """Special tokens, by the tokenizer's names for them."""
    parts: dict[str, tuple[str, dict]]
    """The processor's arguments, each as a class name and its settings."""
    ids: dict[str, str] = field(default_factory=dict)
    """The config's keys for the marks, where they are not NAME_id."""
    settings: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    modality: str = "image"


def tokenizer_for(marks):
    """One token for each byte."""
    first, *rest = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [first, "<s>", "</s>", "<pad>", *rest]  # vLLM's CLIP wants a plain token as id 0.
    tokenizer = Tokenizer(models.BPE({word: row for row, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    ends = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])  # Gemma 3 joins these.
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, extra_special_tokens=dict(marks), **ends
    )


def build(model_type, media):
    """The processor, and the settings that tell the model's config of its tokens."""
    tokenizer = tokenizer_for(media.marks)
    name = transformers.models.auto.processing_auto.PROCESSOR_MAPPING_NAMES[model_type]
    parts = {key: getattr(transformers, kind)(**own) for key, (kind, own) in media.parts.items()}
    processor = getattr(transformers, name)(tokenizer=tokenizer, **parts, **media.settings)
    keys = {media.ids.get(name, f"{name}_id"): mark for name, mark in media.marks.items()}
    return processor, {key: tokenizer.convert_tokens_to_ids(mark) for key, mark in keys.items()}


_SETTINGS = {"Ernie4_5_VLMoeVideoProcessor": {"draw_on_frames": False}}
_DELIMITED = {
    f"{kind}{part}_token": f"<{kind}{part}>"
    for kind in ("image", "video")
    for part in ("", "_start", "_end")
}
_MARKS = {
    "aria": {"image_token": "<|img|>"},
    "ernie4_5_vl_moe": _DELIMITED,
    "hunyuan_vl": _DELIMITED,
    "qianfan_ocr": {f"{name}_token": f"<{name}>" for name in ("start_image", "end_image")}
    | {"context_image_token": "<IMG_CONTEXT>", "video_token": "<video>"},
}


def save_defaults(config_class, folder):
    """For a sweep with text alone. vLLM may still ask a processor for its sizes."""
    tokenizer_for(_MARKS.get(config_class.model_type, {})).save_pretrained(folder)
    for name in ("IMAGE_PROCESSOR", "VIDEO_PROCESSOR", "FEATURE_EXTRACTOR"):
        mapping = getattr(transformers, f"{name}_MAPPING")
        if config_class in mapping:
            kind = mapping[config_class]
            if isinstance(kind, dict):
                kind = kind.get("torchvision") or kind["pil"]
            settings = _SETTINGS.get(kind.__name__, {})
            kind(**settings).save_pretrained(folder)


def _square(side):
    return {"size": {"height": side, "width": side}}


def _qwen(video, patch):
    sizes = {"size": {"shortest_edge": 56 * 56, "longest_edge": 224 * 224}, "patch_size": patch}
    marks = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    marks |= {f"vision_{end}_token": f"<|vision_{end}|>" for end in ("start", "end")}
    parts = {"image_processor": ("Qwen2VLImageProcessor", sizes), "video_processor": (video, sizes)}
    return Media("Look: <|vision_start|><|image_pad|><|vision_end|> What is it?", marks, parts)


_CLIP = {"size": {"shortest_edge": 56}, "crop_size": {"height": 56, "width": 56}}
_GRID = {"image_grid_pinpoints": [[56, 112], [112, 56], [112, 112]]}
_SMALL_TOWER = {"vision_config": {"image_size": 56, "patch_size": 14}}
_IMAGE_INDEX = {"image_token": "image_token_index"}
_LLAVA = {
    "patch_size": 14,
    "vision_feature_select_strategy": "default",
    "num_additional_image_tokens": 1,
}
_IDEFICS = {
    "marks": {
        "image_token": "<image>",
        "fake_image_token": "<fake_token_around_image>",
        "global_image_token": "<global-img>",
        "end_of_utterance_token": "<end_of_utterance>",
    },
    "settings": {"image_seq_len": 4},
    "config": {"scale_factor": 2, "pad_token_id": 3, **_SMALL_TOWER},
}
_TILES = {"size": {"longest_edge": 112}, "max_image_size": {"longest_edge": 56}}
_GEMMA4 = Media(
    "Look: <|image|> What is it?",
    {
        **{f"{kind}_token": f"<|{kind}|>" for kind in ("image", "video", "audio")},
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
    },
    {
        "image_processor": ("Gemma4ImageProcessor", {"max_soft_tokens": 70}),
        "video_processor": ("Gemma4VideoProcessor", {}),
        "feature_extractor": ("Gemma4AudioFeatureExtractor", {}),
    },
    settings={"image_seq_length": 70},
    config={
        "vision_config": transformers.Gemma4VisionConfig(),
        "audio_config": None,
    },
)

MEDIA = {
    "gemma3": Media(
        "Look: <start_of_image> What is it?",
        {
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
            "image_token": "<image_soft_token>",
        },
        {"image_processor": ("Gemma3ImageProcessor", _square(56))},
        {f"{name}_token": f"{name}_token_index" for name in ("boi", "eoi", "image")},
        {"image_seq_length": 4},
        {"mm_tokens_per_image": 4, **_SMALL_TOWER},
    ),
    "gemma4": _GEMMA4,
    "idefics3": Media(
        "Look: <image> What is it?",
        parts={"image_processor": ("Idefics3ImageProcessor", _TILES)},
        **_IDEFICS,
    ),
    "llava": Media(
        "Look: <image> What is it?",
        {"image_token": "<image>"},
        {"image_processor": ("CLIPImageProcessor", _CLIP)},
        _IMAGE_INDEX,
        _LLAVA,
        _SMALL_TOWER,
    ),
    "llava_next": Media(
        "Look: <image> What is it?",
        {"image_token": "<image>"},
        {"image_processor": ("LlavaNextImageProcessor", _CLIP | _GRID)},
        _IMAGE_INDEX,
        _LLAVA,
        _SMALL_TOWER | _GRID,
    ),
    "mistral3": Media(
        "Look: [IMG] What is it?",
        {
            "image_token": "[IMG]",
            "image_break_token": "[IMG_BREAK]",
            "image_end_token": "[IMG_END]",
        },
        {
            "image_processor": (
                "PixtralImageProcessor",
                {"size": {"longest_edge": 112}, "patch_size": 14},
            )
        },
        _IMAGE_INDEX,
        {"patch_size": 14, "spatial_merge_size": 2},
        {"vision_config": {"image_size": 112, "patch_size": 14}},
    ),
    "qwen2_5_vl": _qwen("Qwen2VLVideoProcessor", 14),
    "qwen2_audio": Media(
        "Hear: <|audio_bos|><|AUDIO|><|audio_eos|> What is it?",
        {
            "audio_token": "<|AUDIO|>",
            "audio_bos_token": "<|audio_bos|>",
            "audio_eos_token": "<|audio_eos|>",
        },
        {"feature_extractor": ("WhisperFeatureExtractor", {"feature_size": 128})},
        {"audio_token": "audio_token_index"},
        modality="audio",
    ),
    "qwen2_vl": _qwen("Qwen2VLVideoProcessor", 14),
    **dict.fromkeys(
        ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _qwen("Qwen3VLVideoProcessor", 16)
    ),
    "whisper": Media(
        "<s>",
        {},
        {"feature_extractor": ("WhisperFeatureExtractor", {})},
        config={"decoder_start_token_id": 1, "begin_suppress_tokens": None},
        modality="audio",
    ),
}
"""By model type. The other multimodal models are swept with text alone."""
