from dataclasses import asdict
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy.special import log_softmax
from scipy.stats import entropy

from benchmarks import accuracy, chart, speed, speed_report
from benchmarks.targets import TARGETS


def row(case, ours, release, peer, limit=1e12):
    """Of the large model in 8 bits: prefill needs 1.15 and 1.25, and decode 0.97 and 1.15."""
    target = next(each for each in TARGETS if (each.format, each.case) == ("8-bit", case))
    samples = {speed_report.OURS: ours, speed_report.RELEASE: release, "peer": peer}
    limits = [{"read_bandwidth": limit, "peak_int8_ops": 2 * limit, "peak_bfloat16_flops": 1}]
    work = {"bytes_per_token": 1e9, "flops_per_token": 2e9}
    return asdict(target) | work | {"samples": samples, "limits": limits}


@pytest.mark.parametrize(
    ("measured", "expected"),
    [
        (row("prefill", [13, 1, 14], [11, 11, 50], [10, 9, 50]), True),
        (row("prefill", [13], [11.4], [10]), False),
        (row("prefill", [13], [11], [10.5]), False),
        (row("prefill", [10], [10], [10], limit=11.7e9), True),
        (row("prefill", [10], [10], [10], limit=11.8e9), False),
        (row("decode", [10], [10], [10], limit=11e9), True),
        (row("decode", [10], [10], [10], limit=11.2e9), False),
        (row("decode", [10], [10.4], [5], limit=10e9), False),
    ],
)
def test_medians_decide_and_the_limit_excuses_all_but_a_loss_to_the_release(measured, expected):
    assert speed_report.is_met(measured) == expected


def test_the_best_peer_is_the_fastest_that_ran_to_the_end():
    measured = row("batch", [9, 9], [9, 9], [5, 5])
    measured["samples"] |= {"faster": [6, 6], "dropped": [7]}
    assert speed_report.best_peer(measured) == "faster"


def test_peers_stay_while_they_are_near_the_fastest_in_some_phase():
    speeds = {"reads": (100, 5), "writes": (50, 10), "near": (85, 5), "slow": (70, 7)}
    samples = {
        name: [{"prefill": prefill, "decode": decode}] for name, (prefill, decode) in speeds.items()
    }
    assert speed.contenders(samples, ["prefill", "decode"], 0.2) == ["reads", "writes", "near"]
    assert speed.contenders(samples, ["decode"], 0) == ["writes"]


def test_divergence_matches_scipy():
    expected, actual = log_softmax(np.random.default_rng(0).normal(size=(2, 5, 40)), axis=-1)
    reference = entropy(np.exp(expected), np.exp(actual), axis=-1)
    np.testing.assert_allclose(accuracy.divergences(expected, actual), reference)


def test_chart_shows_wins_and_losses(tmp_path):
    rows = [row("prefill", [60, 66, 63], [1, 1, 1], [30, 30, 30]), row("decode", [8], [1], [10])]
    machine = {"cpu": "Some CPU", "cores": 2, "vllm": "0.35.0"}
    chart.draw({"machine": machine, "rows": rows}, tmp_path / "speed.svg")
    text = "".join(ElementTree.parse(tmp_path / "speed.svg").getroot().itertext())
    assert "2.10x: 63.0 vs 30.0" in text
    assert "0.80x: 8.0 vs 10.0" in text
    assert "lowest to highest round" in text


def test_chart_of_single_figures_claims_no_range(tmp_path):
    machine = {"cpu": "Some CPU", "cores": 2, "vllm": "0.35.0"}
    chart.draw({"machine": machine, "rows": [row("decode", [8], [1], [10])]}, tmp_path / "one.svg")
    assert "lowest to highest round" not in (tmp_path / "one.svg").read_text()
