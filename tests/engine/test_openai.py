"""The real `openai` client against a plain `vllm serve`."""

import json

import openai
import pytest

from tests.engine.support import SMOL

QUESTION = "What is the capital of France?"


@pytest.fixture
def chat(smol_server):
    with smol_server.client() as client:

        def ask(question=QUESTION, **options):
            options = {"temperature": 0, "max_tokens": 24, **options}
            messages = [{"role": "user", "content": question}]
            return client.chat.completions.create(model=SMOL, messages=messages, **options)

        yield ask


def text(completion):
    return completion.choices[0].message.content


def test_chat(chat):
    assert "Paris" in text(chat())


def test_streaming_gives_the_same_text_in_pieces(chat):
    whole = text(chat())
    pieces = [chunk.choices[0].delta.content or "" for chunk in chat(stream=True)]
    assert len(pieces) > 2
    assert "".join(pieces) == whole


def test_a_seed_fixes_the_sample(chat):
    def story(seed):
        return text(chat("Tell me a story.", temperature=1.0, top_p=0.95, seed=seed))

    first, other, again = story(1), story(2), story(1)
    assert first == again != other


def test_logprobs(chat):
    choice = chat(logprobs=True, top_logprobs=3, max_tokens=5).choices[0]
    assert "".join(step.token for step in choice.logprobs.content) == choice.message.content
    for step in choice.logprobs.content:
        top = [candidate.logprob for candidate in step.top_logprobs]
        assert len(top) == 3
        assert top == sorted(top, reverse=True)
        assert top[2] < step.logprob == top[0] <= 0


def test_json_schema(chat):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}, "large": {"type": "boolean"}},
        "required": ["city", "large"],
        "additionalProperties": False,
    }
    response_format = {"type": "json_schema", "json_schema": {"name": "city", "schema": schema}}
    answer = json.loads(text(chat(response_format=response_format, max_tokens=100)))
    assert answer.keys() == {"city", "large"}
    assert answer["city"] in ("Paris", "Rome")
    assert isinstance(answer["large"], bool)


def test_a_bad_request_leaves_the_server_running(chat):
    with pytest.raises(openai.BadRequestError):
        chat("word " * 20_000)
    assert "Paris" in text(chat())
