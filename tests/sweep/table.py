"""The results of the sweep. Those in docs/models.md are the expected ones."""

import re
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

MANUAL = Path(__file__).parents[2] / "docs" / "models.md"
_TABLE = re.compile(r"On vLLM \S+, \d+ of .*\n\n(\|.*\n)*")
_VERDICTS = ("matches", "refused", "not built")
"""Best first. Any other is a failure."""
_SHARE_SLACK = 2


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""
    inputs: str = ""
    native: str = ""


def read():
    rows = _TABLE.search(MANUAL.read_text())[0].splitlines()[4:]
    cells = ([cell.strip() for cell in row.split("|")[1:-1]] for row in rows)
    return {name.strip("`"): Outcome(*rest) for name, *rest in cells}


def write(outcomes):
    MANUAL.write_text(_TABLE.sub(lambda _: f"{render(outcomes)}\n", MANUAL.read_text()))


def render(outcomes):
    counts = Counter(each.verdict for each in outcomes.values())
    eager = sum(each.native == "eager" for each in outcomes.values())
    order = sorted(outcomes, key=lambda name: (outcomes[name].verdict, name.lower()))
    return "\n".join(
        [
            f"On vLLM {version('vllm')}, {counts['matches']} of "
            f"{len(outcomes) - counts['not built']} match, of which {eager} run eagerly, and "
            f"{counts['refused']} are refused. {counts['not built']} more could not be built.",
            "",
            "| Architecture | Result | Largest error, or the reason | Inputs | Native ops |",
            "|---|---|---|---|---|",
            *(f"| {' | '.join([f'`{name}`', *outcomes[name]])} |" for name in order),
        ]
    )


def is_worse(outcome, expected):
    if outcome.verdict not in _VERDICTS:
        return True
    if expected is None:
        return False
    if outcome.verdict != expected.verdict:
        return expected.verdict in _VERDICTS[: _VERDICTS.index(outcome.verdict)]
    fewer_inputs = len(outcome.inputs) < len(expected.inputs)
    return fewer_inputs or _share(outcome) < _share(expected) - _SHARE_SLACK


def _share(outcome):
    return int(outcome.native[:-1]) if outcome.native.endswith("%") else 0
