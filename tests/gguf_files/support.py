"""A small Llama as a GGUF file, written by the `gguf` package, and a hub that serves such files."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

TOKENS = [*sorted(ByteLevel.alphabet()), "he", "ll", "<|im_start|>", "<|im_end|>", "<|endoftext|>"]
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
KEYS = {
    "llama.block_count": 1,
    "llama.context_length": 512,
    "llama.embedding_length": 64,
    "llama.feed_forward_length": 96,
    "llama.attention.head_count": 2,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
    "tokenizer.chat_template": TEMPLATE,
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "smollm",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [1] * 258 + [3] * 3,
    "tokenizer.ggml.merges": ["h e", "l l"],
    "tokenizer.ggml.eos_token_id": 260,
}
SHAPES = {
    "token_embd": (len(TOKENS), 64),
    "output_norm": (64,),
    **{f"blk.0.{name}": (64,) for name in ("attn_norm", "ffn_norm")},
    **{f"blk.0.attn_{name}": (64, 64) for name in ("q", "k", "v", "output")},
    **{f"blk.0.ffn_{name}": (96, 64) for name in ("gate", "up")},
    "blk.0.ffn_down": (64, 96),
}
COMMIT = "c" * 40


def write(path, keys=(), shapes=(), architecture="llama", kind="Q8_0", **options):
    """A key or shape of None is left out."""
    writer, random = gguf.GGUFWriter(path, architecture, **options), np.random.default_rng(0)
    for key, value in (KEYS | dict(keys)).items():
        if value is not None:
            writer.add_key_value(
                key.replace("llama.", f"{architecture}."), value, gguf.GGUFValueType.get_type(value)
            )
    for name, shape in (SHAPES | dict(shapes)).items():
        if shape is not None:
            own = gguf.GGMLQuantizationType[kind if len(shape) == 2 else "F32"]
            values = random.normal(len(shape) == 1, 0.2, shape).astype(np.float32)
            writer.add_tensor(f"{name}.weight", gguf.quantize(values, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class _Hub(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        path, files = unquote(urlparse(self.path).path), self.server.files
        entries = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        found = re.fullmatch(r"/(?:api/models/)?some/model-GGUF(?:/(\S+?)/[^/]+(?:/(.+))?)?", path)
        match found and found[1]:
            case None | "revision" if found:
                self._send(200, json.dumps({"id": "some/model-GGUF", "sha": COMMIT}).encode())
            case "tree":
                self._send(200, json.dumps(entries).encode())
            case "paths-info":
                asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
                self._send(
                    200, json.dumps([e for e in entries if e["path"] in asked["paths"]]).encode()
                )
            case "resolve" if found[2] in files:
                data = files[found[2]]
                headers = {"ETag": hashlib.sha1(data).hexdigest(), "X-Repo-Commit": COMMIT}
                if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                    data = data[int(span[1]) : int(span[2]) + 1]
                self.server.sent += len(data) * (self.command == "GET")
                self._send(206 if span else 200, data, headers)
            case _:
                self._send(404, b"{}", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_POST = do_GET

    def _send(self, status, body, headers=()):
        self.send_response(status)
        for header in (dict(headers) | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


@contextlib.contextmanager
def hub(folder):
    """Serves the folder as some/model-GGUF, and counts the bytes of files that it has `sent`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as server:
        paths = (path for path in folder.rglob("*") if path.is_file())
        server.files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        server.sent, server.url = 0, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
