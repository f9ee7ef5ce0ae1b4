"""Answer one prompt through `vllm.LLM`, and print the speed. Other flags go to vLLM."""

import argparse
import os
import sys
import time

from cpu_backend.cli.bench import positive
from cpu_backend.errors import Refusal
from cpu_backend.plugin.benchmark_start import engine_for
from cpu_backend.plugin.command import read_flags

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/run.sh", description=__doc__, allow_abbrev=False)
    parser.add_argument("--prompt", default="Why is the sky blue? Answer in three sentences.")
    parser.add_argument("--max-tokens", type=positive, default=128)
    options, words = parser.parse_known_args()
    if not options.prompt.strip():
        parser.error("the prompt is empty")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    flags = read_flags(words, DEFAULT_MODEL)

    print(f"==> Starting {flags.model}; the first start also downloads it", file=sys.stderr)
    with engine_for(flags) as engine:
        from vllm import SamplingParams

        llm, params = engine.llm, SamplingParams(temperature=0, max_tokens=options.max_tokens)
        messages = [{"role": "user", "content": options.prompt}]
        began = time.perf_counter()
        if getattr(llm.get_tokenizer(), "chat_template", None):
            (output,) = llm.chat(messages, params, use_tqdm=False)
        else:
            (output,) = llm.generate(options.prompt, params, use_tqdm=False)
        seconds = time.perf_counter() - began

    answer = output.outputs[0]
    tokens = len(answer.token_ids)
    print(f"\n> {options.prompt}\n\n{answer.text.strip()}\n")
    print(
        f"{tokens / seconds:.1f} tokens/s: {tokens} tokens in {seconds:.2f} s, "
        f"including the prompt of {len(output.prompt_token_ids)}"
    )


if __name__ == "__main__":
    try:
        main()
    except Refusal as error:
        sys.exit(f"error: {error}")
