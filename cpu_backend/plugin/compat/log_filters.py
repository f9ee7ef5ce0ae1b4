"""Lines of vLLM's and PyTorch's logs that are about GPUs, are untrue here, or warn of nothing."""

import logging

# By logger: a part of each message.
DROPPED = {
    "torch._library.triton": ("Triton not available",),
    "torch.utils.cpp_extension": ("No CUDA runtime is found",),
    "torch.utils.flop_counter": ("triton not found",),
    "vllm.config.vllm": (
        "Inductor compilation was disabled by user",  # It is replay that takes its place.
        "Enforce eager set",  # Our own warning says what that costs here.
        "Cudagraph",
    ),
    "vllm.config.kernel": ("Final IR op priority",),
    "vllm.utils.numa_utils": ("Automatic NUMA binding unavailable",),  # We bind each rank.
    "vllm.utils.torch_utils": ("Torch threads",),  # We undo that cut to one thread at once.
}
# These are true, and happen in ordinary starts.
DEMOTED = {
    "vllm.config.model": {"Default vLLM sampling parameters have been overridden": logging.INFO},
    # Once for each norm of a GGUF file or a float32 checkpoint, which --dtype casts on purpose.
    "vllm.model_executor.models.utils": {"Attempted to load weight %s with dtype": logging.DEBUG},
}


def install() -> None:
    for name in DROPPED:
        logging.getLogger(name).addFilter(_is_kept)
    for name in DEMOTED:
        logging.getLogger(name).addFilter(_demote)


def _demote(record: logging.LogRecord) -> bool:
    for part, level in DEMOTED[record.name].items():
        if part in str(record.msg):
            record.levelno, record.levelname = level, logging.getLevelName(level)
    return logging.getLogger(record.name).isEnabledFor(record.levelno)


def _is_kept(record: logging.LogRecord) -> bool:
    return not any(part in str(record.msg) for part in DROPPED[record.name])
