"""Coverage-guided fuzzing of one target, by atheris: TARGET [libFuzzer flags]."""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["cpu_backend"]):
    from tests.fuzz import targets

if __name__ == "__main__":
    target = getattr(targets, sys.argv[1])
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate([*targets.SEEDS[target], *targets.WORDS]):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([sys.argv[0], *sys.argv[2:], corpus], target)
        atheris.Fuzz()
