"""What scripts/run.sh runs once it has installed."""

import re
import sys

from tests.engine.servers import process
from tests.engine.support import SMOL


def test_it_answers_and_prints_the_speed(pytestconfig):
    script = pytestconfig.rootpath / "scripts" / "answer.py"
    words = [SMOL, "--prompt", "What is the capital of France?", "--max-tokens", "8"]
    with process([sys.executable, script, *words], None) as (running, log):
        assert running.wait(600) == 0, log.read_text()
        assert "Paris" in log.read_text()
        assert re.search(r"\d tokens/s: \d tokens in", log.read_text())
