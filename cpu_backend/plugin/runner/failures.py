"""Requests that a step could not answer. Each fails alone, and the engine goes on."""

from dataclasses import dataclass, field

from vllm.outputs import RequestError
from vllm.v1.outputs import ModelRunnerOutput

Errors = dict[str, RequestError]
"""By request id."""

NOT_FINITE = RequestError(
    "not_finite",
    "The model computed NaN or infinite values for this request. If it runs in float16, its "
    "activations may have overflowed: serve it with --dtype bfloat16 or float32.",
)


def invalid(message: str) -> RequestError:
    """The request's own fault, which the server answers with status 400."""
    return RequestError("validation_error", message)


NO_TOKEN = invalid(
    "The request's options rule out every token. Check allowed_token_ids, bad_words, logit_bias "
    "and structured outputs, and the stop tokens that min_tokens bans."
)


@dataclass(slots=True)
class StepOutput(ModelRunnerOutput):
    """vLLM's output has no place for errors. Our scheduler reads them from here."""

    errors: Errors = field(default_factory=dict)

    def fail(self, errors: Errors) -> None:
        """Replace these requests' results by their errors."""
        self.errors |= errors
        for row, request_id in enumerate(self.req_ids):
            if request_id not in errors:
                continue
            if self.sampled_token_ids:
                self.sampled_token_ids[row] = []
            if self.pooler_output:
                self.pooler_output[row] = None
            self.prompt_logprobs_dict.pop(request_id, None)
            self.prompt_token_id_logprobs_dict.pop(request_id, None)
