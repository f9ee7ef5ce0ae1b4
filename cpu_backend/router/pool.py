"""Which models are awake: they sleep when idle or in the way, wake on a request, and restart."""

import asyncio
import logging
import signal
import time
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from enum import StrEnum

from cpu_backend.errors import Refusal
from cpu_backend.router.backend import Backend

logger = logging.getLogger(__name__)

_POLL_SECONDS, _WATCH_SECONDS, _PROBE_SECONDS = 0.02, 0.25, 5
_LONGEST_PAUSE_SECONDS = 60
_MOST_SILENCES = 6  # A huge request can keep a server's event loop busy for a while.


class State(StrEnum):
    DOWN = "down"
    STARTING = "starting"
    WAKING = "waking"
    AWAKE = "awake"
    DRAINING = "draining"
    """It finishes its requests and then sleeps. New ones wait for it to wake."""
    ASLEEP = "asleep"


class Unavailable(Exception):
    """The model cannot answer for now."""


@dataclass(eq=False)
class Model:
    name: str
    backend: Backend
    awake_bytes: int
    resting_bytes: int
    idle_seconds: float | None
    state: State = State.DOWN
    has_failed: bool = False
    """Whether its last start has failed, so that no request should wait for the next."""
    restarts: int = 0
    last_used: float = 0
    users: set[asyncio.Future[None]] = field(default_factory=set)
    waiting: set[asyncio.Future[None]] = field(default_factory=set)

    @property
    def is_up(self) -> bool:
        return self.state not in (State.DOWN, State.STARTING)

    @property
    def held_bytes(self) -> int:
        return self.resting_bytes if self.state in (State.DOWN, State.ASLEEP) else self.awake_bytes


class Pool:
    def __init__(self, models: Sequence[Model], available: int) -> None:
        self.models, self._available = models, available
        self._memory = asyncio.Lock()
        """Held while models go to sleep or wake. It is fair, so no model waits for ever."""
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        """One after the other, since each start takes all cores."""
        for model in self.models:
            if not await self._start(model):
                raise Refusal(f"{model.name} did not start. The log above says why.")
            self._spawn(self._restart_when_dead(model))
            self._spawn(self._sleep_when_idle(model))
            self._spawn(self._end_when_stuck(model))

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*(model.backend.stop() for model in self.models))

    @asynccontextmanager
    async def using(self, model: Model) -> AsyncIterator[None]:
        """Inside, the model is awake and stays so."""
        ticket: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        try:
            if model.state is State.AWAKE:
                model.users.add(ticket)
            elif model.has_failed:
                raise Unavailable
            else:
                if not model.waiting:
                    self._spawn(self._wake(model))
                model.waiting.add(ticket)
                await ticket
            yield
        finally:
            model.waiting.discard(ticket)
            model.users.discard(ticket)
            model.last_used = time.monotonic()

    async def _start(self, model: Model) -> bool:
        async with self._memory:
            await self._make_room(model)
            model.state = State.STARTING
        logger.info("Starting %s", model.name)
        try:
            model.has_failed = not await model.backend.start()
        except (OSError, EOFError) as error:  # No memory for a fork, or no disk for its folder.
            logger.error("No process can be made for %s: %r", model.name, error)
            model.has_failed = True
        if model.has_failed:
            model.state = State.DOWN
            for ticket in model.waiting:
                if not ticket.done():
                    ticket.set_exception(Unavailable())
        else:
            logger.info("%s is ready, as process %d", model.name, model.backend.pid)
            self._open(model)
        return not model.has_failed

    def _open(self, model: Model) -> None:
        """All that have waited get their turn, before the model can be put to sleep again."""
        model.state, model.last_used = State.AWAKE, time.monotonic()
        while model.waiting:
            if not (ticket := model.waiting.pop()).done():
                model.users.add(ticket)
                ticket.set_result(None)

    async def _wake(self, model: Model) -> None:
        if not model.is_up:
            return  # Its start opens it.
        async with self._memory:
            if model.state is State.ASLEEP and model.waiting:
                await self._make_room(model)
                if await self._change(model, State.ASLEEP, State.WAKING, "wake"):
                    logger.info("%s is awake", model.name)
                    self._open(model)

    async def _make_room(self, model: Model) -> None:
        others = [each for each in self.models if each is not model]
        while model.awake_bytes + sum(each.held_bytes for each in others) > self._available:
            if awake := [each for each in others if each.state is State.AWAKE]:
                first = min(awake, key=lambda each: (bool(each.users), each.last_used))
                await self._sleep(first, f"to make room for {model.name}")
            else:  # One is starting, or ending.
                await asyncio.sleep(_POLL_SECONDS)

    async def _sleep(self, model: Model, reason: str) -> None:
        model.state = State.DRAINING
        while model.users:
            await asyncio.sleep(_POLL_SECONDS)
        if await self._change(model, State.DRAINING, State.DRAINING, "sleep"):
            model.state = State.ASLEEP
            logger.info("%s sleeps, %s", model.name, reason)

    async def _change(self, model: Model, before: State, during: State, order: str) -> bool:
        """The server may die at any moment."""
        if model.state is not before:
            return False
        model.state = during
        return await model.backend.tell(order) and model.state is during

    async def _restart_when_dead(self, model: Model) -> None:
        while True:
            status = await model.backend.wait()
            model.state, pause = State.DOWN, 1
            model.restarts += 1
            logger.error("%s has ended with status %s, and is started again", model.name, status)
            while not await self._start(model):
                logger.error("%s did not start. The next try is in %d s.", model.name, pause)
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    async def _sleep_when_idle(self, model: Model) -> None:
        def is_idle(seconds: float) -> bool:
            is_unused = model.state is State.AWAKE and not model.users
            return is_unused and time.monotonic() - model.last_used >= seconds

        while model.idle_seconds is not None:
            await asyncio.sleep(_WATCH_SECONDS)
            if is_idle(model.idle_seconds):
                async with self._memory:
                    if is_idle(model.idle_seconds):
                        await self._sleep(model, f"after {model.idle_seconds:g} idle seconds")

    async def _end_when_stuck(self, model: Model) -> None:
        """Its own probe knows how long a step may take."""
        silences = 0
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            health = await model.backend.get("/health") if model.is_up else None
            silences = silences + 1 if health is None and model.is_up else 0
            if silences >= _MOST_SILENCES or (health is not None and not health.ok):
                model.backend.signal(signal.SIGKILL)

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
