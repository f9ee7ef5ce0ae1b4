"""Engines on a store of their own, and what each start did."""

import contextlib
import logging

from tests.engine.support import engine, generate, token_prompts

PROMPTS = token_prompts([3, 70])


class Start(logging.Handler):
    def __init__(self):
        super().__init__()
        self.llm, self.records = None, []

    def emit(self, record):
        self.records.append(record)

    def said(self, text):
        return any(text in record.getMessage() for record in self.records)

    @property
    def warnings(self):
        about = [r for r in self.records if ".artifacts." in r.name or r.name.endswith(".sleep")]
        return [record.getMessage() for record in about if record.levelno >= logging.WARNING]

    @property
    def hits(self):
        """Whether the weights, and the recorded steps, came from the store."""
        return self.said("Found the weights"), self.said("Found the recorded steps")

    @property
    def worker(self):
        return self.llm.collective_rpc(lambda worker: worker)[0]

    def answer(self):
        self.llm.reset_prefix_cache()
        return generate(self.llm, PROMPTS, 4)


@contextlib.contextmanager
def start(model, root, env=None, **options):
    import vllm  # noqa: F401  # Its import sets up the logger.

    run, logger = Start(), logging.getLogger("vllm")
    logger.addHandler(run)
    try:
        environ = {"CPU_BACKEND_CACHE_DIR": str(root), **(env or {})}
        with engine(str(model), environ, skip_tokenizer_init=True, **options) as run.llm:
            yield run
    finally:
        logger.removeHandler(run)


def started(model, root, env=None, **options):
    """A start that is over, and its answer."""
    with start(model, root, env, **options) as run:
        return run, run.answer()
