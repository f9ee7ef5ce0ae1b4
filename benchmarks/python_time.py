"""Python's time in a decode step, against that of a plain model in the release."""

import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from benchmarks import contest, installation, ours, release_build
from benchmarks.workspace import SMALL_MODEL, cached, making

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"  # Its language model is SMALL_MODEL's size.
MOST_TIME = 1.3
_IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
_SPECULATION = json.dumps({"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2})
CASES = {
    "plain": (SMALL_MODEL, []),
    "LoRA": (SMALL_MODEL, ["--enable-lora"]),
    "vision tower": (VISION_MODEL, []),
    "changing token count": (SMALL_MODEL, ["--speculative-config", _SPECULATION]),
}


def _adapter() -> Path:
    target = cached(SMALL_MODEL, "adapter")
    if not target.exists():
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(SMALL_MODEL)
        config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
        with making(target) as scratch:
            get_peft_model(model, config).save_pretrained(scratch)
    return target


def measure(options: Namespace) -> dict[str, Any]:
    flags = [*ours.FORMATS[options.formats[0]], "--max-model-len", "2048"]
    with installation.start(release_build.python(), SMALL_MODEL, flags, _IN_PROCESS) as baseline:
        baseline("time_the_worker")
        rows = [row for case in CASES for row in _compare(case, flags, baseline, options.rounds)]
    return {"rows": rows}


def _compare(
    case: str, flags: list[str], baseline: installation.Call, rounds: int
) -> list[dict[str, Any]]:
    model, own_flags = CASES[case]
    adapter = str(_adapter()) if case == "LoRA" else None
    with installation.start(sys.executable, model, [*flags, *own_flags], _IN_PROCESS) as call:
        call("time_the_worker")
        if "--speculative-config" in own_flags:
            call("vary_token_count")

        def hold(part: str, target: float | None) -> dict[str, Any]:
            return contest.hold(
                f"ms in the {part}, {case}: a plain model in the other",
                target,
                rounds,
                lambda _: call("python_milliseconds", adapter)[part],
                lambda _: baseline("python_milliseconds", None)[part],
            ) | {"less_is_better": True}

        return [hold("worker", MOST_TIME), hold("engine", None)]
