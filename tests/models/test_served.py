"""The real models through `vllm serve` and the `openai` client. A bad input fails alone."""

import base64
import io

import openai
import pytest

from tests.engine.servers import server
from tests.models import media

pytestmark = pytest.mark.full


def test_embeddings():
    with server(media.MINILM) as running, running.client() as client:
        with pytest.raises(openai.BadRequestError):
            client.embeddings.create(model=media.MINILM, input="word " * 2000)
        answer = client.embeddings.create(model=media.MINILM, input=[media.QUERY, *media.TEXTS])
    query, *texts = (each.embedding for each in answer.data)
    near, *far = media.cosines([query], texts)
    assert near > 0.7 > 0.3 > max(far)


def test_reranking():
    with server(media.RERANKER) as running, running.client() as client:
        body = {"model": media.RERANKER, "query": media.QUERY, "documents": media.TEXTS[::-1]}
        answer = client.post(f"{running.url}/rerank", body=body, cast_to=object)
    assert answer["results"][0]["document"]["text"] == media.TEXTS[0]


def test_speech():
    wave = media.speech()[0]
    with server(media.WHISPER) as running, running.client() as client:

        def hear(data):
            file = ("speech.wav", data)
            return client.audio.transcriptions.create(model=media.WHISPER, file=file, language="en")

        with pytest.raises(openai.BadRequestError):
            hear(wave[:12] + b"nonsense" * 99)
        assert "how are you" in hear(wave).text.lower()


def test_vision():
    file = io.BytesIO()
    media.picture().save(file, "png")
    with server(media.SMOLVLM) as running, running.client() as client:

        def look(data):
            url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
            question = {"type": "text", "text": "What color is the circle?"}
            content = [{"type": "image_url", "image_url": {"url": url}}, question]
            messages = [{"role": "user", "content": content}]
            return client.chat.completions.create(
                model=media.SMOLVLM, messages=messages, temperature=0, max_tokens=8
            )

        with pytest.raises(openai.BadRequestError):
            look(file.getvalue()[:99])
        assert "red" in look(file.getvalue()).choices[0].message.content.lower()
