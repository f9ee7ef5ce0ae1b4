"""The room in /dev/shm for vLLM's message queues between an engine and its ranks."""

import shutil

FOLDER = "/dev/shm"
CHUNK_BYTES, CHUNKS = 256 << 10, 10
QUEUE_BYTES = (CHUNK_BYTES + 4096) * CHUNKS


def bytes_needed(ranks: int, stages: int = 1) -> int:
    """vLLM has a queue to all workers, one from each, and one within each pipeline stage."""
    return (1 + ranks + stages) * QUEUE_BYTES


def bytes_free() -> int:
    try:
        return shutil.disk_usage(FOLDER).free
    except OSError:
        return 0
