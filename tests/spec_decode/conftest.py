import pytest

from cpu_backend.plugin.config import memory_plan
from cpu_backend.plugin.spec_decode import costs, proposer


@pytest.fixture
def cheap_drafts(monkeypatch):
    """Timings decide whether drafts are made, and no test may hang on those."""

    def learn_step(self, *timing):
        learn(self, *timing)
        self._margins, self.drafter_step = [1e-3] * len(self._margins), 1e-3

    learn = costs.Costs.learn_step
    monkeypatch.setattr(costs.Costs, "learn_step", learn_step)
    monkeypatch.setattr(proposer, "_LONGEST_REST", 0)
    monkeypatch.setattr(costs.Costs, "needs_plain_step", False)
    monkeypatch.setattr(costs.Costs, "learn_drafter_step", lambda *timing: None)


@pytest.fixture
def copies_small_models(monkeypatch):
    monkeypatch.setattr(memory_plan, "LEAST_COPIED_BYTES", 0)
