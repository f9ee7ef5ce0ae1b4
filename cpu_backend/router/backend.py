"""One model's vLLM server: its process, and its private socket."""

import asyncio
import os
import shutil
import signal
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import aiohttp

from cpu_backend.plugin import member
from cpu_backend.plugin.member import Member
from cpu_backend.router.forks import CONTEXT

FAULTS = (aiohttp.ClientError, OSError)
"""What a call raises if the server has died. OSError includes a timeout."""
_ANSWER_SECONDS, _STOP_SECONDS = 10, 20


class Backend:
    def __init__(self, planned: Member, share: int, folder: Path) -> None:
        self.planned, self._share, self._folder = planned, share, folder
        self.cards: list[dict[str, Any]] = []
        """Its part of /v1/models, when it last answered."""
        self._process: BaseProcess | None = None
        self._ended = asyncio.Event()
        self._ended.set()
        self.session = aiohttp.ClientSession(
            "http://localhost",
            # A connection that is kept might be closed by the server just as it is used again.
            connector=aiohttp.UnixConnector(str(folder / "http"), force_close=True, limit=0),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept-Encoding", "Content-Type", "User-Agent"),
        )

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    async def start(self) -> bool:
        """Whether it has come up."""
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(0o700, parents=True)
        arguments = (self.planned, self._share, str(self._folder / "http"))
        self._process = process = CONTEXT.Process(target=member.serve, args=arguments)
        process.start()
        self._ended.clear()
        asyncio.get_running_loop().add_reader(process.sentinel, self._note_end, process)
        while not self._ended.is_set():
            if await self.refresh_cards():
                return True
            await asyncio.sleep(0.05)
        return False

    async def wait(self) -> int | None:
        """Until it has ended. Returns its status."""
        await self._ended.wait()
        return self._process.exitcode if self._process else None

    async def stop(self) -> None:
        self.signal(signal.SIGTERM)
        with suppress(TimeoutError):
            await asyncio.wait_for(self.wait(), _STOP_SECONDS)
        self.signal(signal.SIGKILL)
        await self.wait()
        await self.session.close()

    def signal(self, number: int) -> None:
        if self.pid and not self._ended.is_set():
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    async def get(self, path: str) -> aiohttp.ClientResponse | None:
        """With its body read. None if there is no answer."""
        with suppress(*FAULTS):
            async with asyncio.timeout(_ANSWER_SECONDS), self.session.get(path) as response:
                await response.read()
                return response
        return None

    async def refresh_cards(self) -> bool:
        response = await self.get("/v1/models")
        if response is None or not response.ok:
            return False
        self.cards = (await response.json())["data"]
        return True

    async def tell(self, order: str) -> bool:
        """`sleep` or `wake`. A server that fails to obey is ended."""
        with suppress(*FAULTS):
            async with self.session.post("/", headers={member.ORDER_HEADER: order}) as response:
                if response.ok:
                    return True
        self.signal(signal.SIGKILL)
        return False

    def _note_end(self, process: BaseProcess) -> None:
        asyncio.get_running_loop().remove_reader(process.sentinel)
        process.join()
        assert process.pid is not None
        with suppress(ProcessLookupError):  # An engine that it has left would keep its memory.
            os.killpg(process.pid, signal.SIGKILL)
        self._ended.set()
