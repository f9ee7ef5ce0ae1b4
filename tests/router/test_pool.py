"""Sleeping, waking and restarting, in orders that real servers would rarely show."""

import asyncio
import random

import pytest

from cpu_backend.router import pool as pools
from cpu_backend.router.pool import Model, Pool, State, Unavailable


class Process:
    """Stands in for our `Backend`, and knows whether it holds memory."""

    pid = 1

    def __init__(self):
        self.ended, self.is_awake, self.can_start, self.wakes = asyncio.Event(), False, True, 0

    async def start(self):
        await asyncio.sleep(0.002)
        if self.can_start:
            self.ended.clear()
        self.is_awake = self.can_start
        return self.can_start

    async def tell(self, order):
        await asyncio.sleep(0.001)
        self.is_awake = order == "wake" and not self.ended.is_set()
        self.wakes += self.is_awake
        return not self.ended.is_set()

    async def wait(self):
        await self.ended.wait()

    async def stop(self):
        self.ended.set()
        self.is_awake = False


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    monkeypatch.setattr(pools, "_POLL_SECONDS", 0.001)
    monkeypatch.setattr(pools, "_PROBE_SECONDS", 1000)


def run(scenario, available):
    async def main():
        models = [Model(name, Process(), 10, 1, None) for name in "abc"]
        pool = Pool(models, available)
        await pool.start()
        async with asyncio.timeout(120):
            await scenario(pool, *models)
        await pool.stop()

    asyncio.run(main())


async def use(pool, model, seconds=0.0):
    async with pool.using(model):
        await asyncio.sleep(seconds)
        assert model.backend.is_awake


def test_the_longest_unused_model_makes_room():
    async def scenario(pool, a, b, c):
        assert [each.state for each in (a, b, c)] == ["asleep", "awake", "awake"]
        await use(pool, b)
        await use(pool, a)
        assert [each.state for each in (a, b, c)] == ["awake", "awake", "asleep"]

    run(scenario, 21)


def test_requests_that_waited_share_one_turn():
    async def scenario(pool, a, b, c):
        await asyncio.gather(*(use(pool, each, 0.005) for each in [a, b, c] * 20))
        assert [each.backend.wakes for each in (a, b, c)] == [1, 1, 0]

    run(scenario, 12)


def test_a_failed_restart_turns_requests_away_and_the_others_go_on():
    async def scenario(pool, a, b, c):
        a.backend.can_start = False
        await a.backend.stop()
        await asyncio.sleep(0)
        for _ in ("it waits for the restart", "it does not wait for the next"):
            with pytest.raises(Unavailable):
                await use(pool, a)
        await use(pool, b)
        a.backend.can_start = True
        while a.state is not State.AWAKE:
            await asyncio.sleep(0.01)
        await use(pool, a)
        assert a.restarts == 1

    run(scenario, 30)


def test_with_hang_ups_and_deaths_all_are_served_within_the_memory():
    async def scenario(pool, *models):
        luck, served = random.Random(0), []

        async def request(model):
            async with pool.using(model):
                assert sum(each.backend.is_awake for each in models) <= 1
                await asyncio.sleep(luck.random() / 300)
                served.append(model)

        tasks = []
        for _ in range(600):
            tasks.append(asyncio.create_task(request(luck.choice(models))))
            await asyncio.sleep(luck.random() / 500)
            if luck.random() < 0.3:
                luck.choice(tasks[-5:]).cancel()
            if luck.random() < 0.05:
                await luck.choice(models).backend.stop()
        await asyncio.wait(tasks)
        assert all(task.cancelled() or task.result() is None for task in tasks)
        assert len(served) > 300 and sum(model.restarts for model in models) > 5

    run(scenario, 12)
