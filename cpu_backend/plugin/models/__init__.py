"""Much-used architectures that vLLM lacks. Their modules are imported only when one is served."""

_ENCODER_TASKS = {
    "Model": "EncoderForEmbedding",
    "ForMaskedLM": "EncoderForEmbedding",
    "ForSequenceClassification": "EncoderForSequenceClassification",
    "ForTokenClassification": "EncoderForTokenClassification",
}
_ATTENTION_FREE = ("MambaForCausalLM", "FalconMambaForCausalLM")

ARCHITECTURES = {
    **{
        family + task: f"encoder_tasks:{name}"
        for family in ("DistilBert", "MPNet", "Deberta", "DebertaV2")
        for task, name in _ENCODER_TASKS.items()
    },
    **dict.fromkeys(_ATTENTION_FREE, "mamba:MambaForCausalLM"),
    "JambaForCausalLM": "mamba:JambaForCausalLM",
}


def register() -> None:
    """An architecture that another plugin has registered stays that plugin's."""
    from vllm import ModelRegistry
    from vllm.model_executor.models.config import MambaModelConfig, register_model_config

    for architecture in ARCHITECTURES.keys() - ModelRegistry.get_supported_archs():
        ModelRegistry.register_model(architecture, f"{__name__}.{ARCHITECTURES[architecture]}")
        if architecture in _ATTENTION_FREE:
            register_model_config(architecture, MambaModelConfig)
