"""Bounds the sequences that one HTTP request fans out into.

vLLM bounds `n` alone, and the prompts of only some routes. It then makes every sequence on the
event loop, where a million of them keep all other requests waiting.
"""

from vllm import envs
from vllm.exceptions import VLLMValidationError

# The fields in which some route takes a list of prompts.
_PROMPT_LISTS = (
    *("prompt", "messages", "input", "items"),
    *("texts", "images", "inputs"),
    *("queries", "documents", "text_1", "text_2", "data_1", "data_2"),
)


def check_fan_out(request: object) -> None:
    prompts, field = max((_count(request, field), field) for field in _PROMPT_LISTS)
    n = getattr(request, "n", None)
    if not isinstance(n, int) or n < 1:
        n = 1
    if prompts * n > envs.VLLM_MAX_N_SEQUENCES:
        raise VLLMValidationError(
            f"{prompts} prompt(s) with n={n} make {prompts * n} sequences, but one request may "
            f"have at most {envs.VLLM_MAX_N_SEQUENCES}. Split the request, or raise "
            "VLLM_MAX_N_SEQUENCES on the server.",
            parameter="n" if n > 1 else field,
        )


def _count(request: object, field: str) -> int:
    value = getattr(request, field, None)
    if not isinstance(value, list | tuple) or not value or isinstance(value[0], int):
        return 1  # A list of token ids is one prompt.
    if field in ("messages", "input") and not isinstance(value[0], str | list):
        return 1  # So is a conversation.
    return len(value)
