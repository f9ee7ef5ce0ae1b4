from dataclasses import asdict
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy.special import log_softmax
from scipy.stats import entropy

from benchmarks import accuracy, chart, speed, speed_report
from benchmarks.peer import Peer
from benchmarks.targets import TARGETS


def row(case: str, ours: list[float], theirs: list[float], bandwidth: float = 100e9) -> dict:
    target = next(target for target in TARGETS if target.case == case)
    measured = {"ours": ours, "theirs": theirs, "read_bandwidth": [bandwidth]}
    return asdict(target) | measured | {"bytes_per_token": 1e9, "isa": "native"}


@pytest.mark.parametrize(
    ("measured", "expected"),
    [
        (row("decode", [12, 1, 13], [10, 9, 50]), "met"),
        (row("decode", [11.9, 99, 1], [10, 10, 10]), "MISSED"),
        (row("decode", [10], [10], bandwidth=11e9), "met (bandwidth)"),
        (row("decode", [10], [10], bandwidth=11.2e9), "MISSED"),
        (row("small-decode", [9], [10], bandwidth=9e9), "MISSED"),
        (row("batch", [10], [10], bandwidth=10e9), "MISSED"),
    ],
)
def test_medians_decide_and_bandwidth_excuses_only_large_decodes(measured, expected):
    assert speed_report.outcome(measured) == expected


def test_the_peer_keeps_its_fastest_form_for_each_phase():
    speeds = {"reads": (100, 5), "writes": (50, 10), "near": (85, 5), "slow": (70, 7)}
    samples = {
        Peer(name, Path(), Path(), 1, ()): [{"prefill": prefill, "decode": decode}]
        for name, (prefill, decode) in speeds.items()
    }

    def kept(phases: list, tolerance: float) -> list[str]:
        return [peer.label for peer in speed.contenders(samples, phases, tolerance)]

    assert kept(["prefill", "decode"], 0.2) == ["reads", "writes", "near"]
    assert kept(["prefill", "decode"], 0) == ["reads", "writes"]
    assert kept(["decode"], 0) == ["writes"]


def test_divergence_matches_scipy():
    expected, actual = log_softmax(np.random.default_rng(0).normal(size=(2, 5, 40)), axis=-1)
    reference = entropy(np.exp(expected), np.exp(actual), axis=-1)
    np.testing.assert_allclose(accuracy.divergences(expected, actual), reference)


def test_chart_shows_wins_and_losses(tmp_path):
    rows = [row("prefill", [60, 66, 63], [30, 30, 30]), row("decode", [8], [10])]
    machine = {"cpu": "Some CPU", "cores": 2, "vllm": "0.35.0"}
    chart.draw({"machine": machine, "rows": rows}, tmp_path / "speed.svg")
    text = "".join(ElementTree.parse(tmp_path / "speed.svg").getroot().itertext())
    assert "2.10x: 63.0 vs 30.0" in text
    assert "0.80x: 8.0 vs 10.0" in text
