"""The adapters that a rank has loaded, by the ids that users gave them and by their contents.

A version is one content of an adapter's files. It never changes, and it lasts as long as a request
uses it, whatever happens to the files or the id meanwhile. All ranks get the same calls.
"""

import itertools
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
from vllm.lora.lora_model import LoRAModel
from vllm.lora.model_manager import LoRAModelManager
from vllm.lora.request import LoRARequest
from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin

from cpu_backend.errors import Refusal
from cpu_backend.plugin.distributed.agreement import on_all_ranks
from cpu_backend.plugin.lora.files import AdapterContents, AdapterFiles, BadAdapter
from cpu_backend.plugin.lora.fitting import fit


@dataclass(frozen=True)
class _Entry:
    name: str
    path: str
    digest: str


class AdapterRegistry:
    def __init__(self, runner: LoRAModelRunnerMixin, has_weights: Callable[[], bool]) -> None:
        self.versions: dict[str, LoRAModel] = {}
        """By digest. Each has an id of its own, which is all that the scheduler and steps see."""
        self._runner, self._has_weights = runner, has_weights
        self._entries: dict[int, _Entry] = {}  # The least recently used comes first.
        self._pinned: set[int] = set()
        self._in_use: set[int] = set()
        self._on_disk: set[str] = set()
        self._stamps: dict[tuple[object, ...], str] = {}
        self._numbers = itertools.count(1)

    def ids(self) -> set[int]:
        return set(self._entries)

    def add(self, request: LoRARequest, reread: bool) -> str:
        """Returns the digest. If the adapter is refused, nothing has changed."""
        self._runner._ensure_lora_enabled()
        user_id, source = request.lora_int_id, (request.lora_name, request.lora_path)
        entry = self._entries.get(user_id)
        if reread or entry is None or (entry.name, entry.path) != source:
            try:
                entry = _Entry(*source, self._load(request, reread))
            except (BadAdapter, Refusal) as error:  # A Refusal is what another rank found.
                raise ValueError(f"The adapter {request.lora_name} {error}") from None
        self._entries.pop(user_id, None)
        evictable = [each for each in self._entries if each not in self._pinned]
        excess = len(self._entries) + 1 - self._runner.lora_config.max_cpu_loras
        for each in evictable[: max(excess, 0)]:
            del self._entries[each]
        self._entries[user_id] = entry
        self._retire()
        return entry.digest

    def admit(self, request: LoRARequest, in_use: set[int]) -> LoRARequest:
        """What a new request carries for `request`. `in_use` has the versions of the open ones.

        vLLM puts the path into the hash of each cached block, so the digest takes its place.
        """
        self._in_use = set(in_use)
        digest = self.add(request, reread=False)
        self._in_use.add(number := self.versions[digest].id)
        return LoRARequest(request.lora_name, number, digest)

    def remove(self, user_id: int) -> bool:
        self._pinned.discard(user_id)
        removed = self._entries.pop(user_id, None) is not None
        self._retire()
        return removed

    def pin(self, user_id: int) -> None:
        """Keep it loaded. It still yields its slot, or else no other adapter might get one."""
        if user_id not in self._entries:
            raise ValueError(f"No adapter with the id {user_id} is loaded. Call add_lora first.")
        self._pinned.add(user_id)

    def _load(self, request: LoRARequest, reread: bool) -> str:
        read: list[AdapterContents] = []

        def identify() -> str:
            files = AdapterFiles.of(request)
            if not reread and (known := self._stamps.get(files.stamp())):
                return known
            read.append(files.read())
            return read[0].digest

        digest, *others = on_all_ranks(identify)
        if any(other != digest for other in others):
            raise BadAdapter("has other contents on one rank than on another. Copy it to all.")
        if digest not in self.versions:
            manager = self._runner.lora_manager._adapter_manager
            adapter = fit(manager, read[0], next(self._numbers), self._has_weights())
            try:
                on_all_ranks(lambda: _try_in_slot(manager, adapter))
            except Exception:
                manager.remove_adapter(adapter.id)
                raise
            self.versions[digest] = adapter
        self._stamps.update({contents.stamp: digest for contents in read})
        return digest

    def _retire(self) -> None:
        """Free the versions that no id stands for. Those that requests still use go to disk."""
        for digest in self.versions.keys() - {entry.digest for entry in self._entries.values()}:
            adapter = self.versions[digest]
            if adapter.id in self._in_use and digest in self._on_disk:
                continue
            self._runner.lora_manager.remove_adapter(adapter.id)
            if adapter.id in self._in_use:
                self.versions[digest] = _mapped_from_disk(adapter)
                self._on_disk.add(digest)
            else:
                del self.versions[digest]
                self._on_disk.discard(digest)
                self._stamps = {key: kept for key, kept in self._stamps.items() if kept != digest}


def _try_in_slot(manager: LoRAModelManager, adapter: LoRAModel) -> None:
    """Do now what a step will do, so that no fault is left to be found there."""
    manager.add_adapter(adapter)
    manager.activate_adapter(adapter.id)


def _mapped_from_disk(adapter: LoRAModel) -> LoRAModel:
    """A copy in a nameless file, whose pages the system can take back. A full disk gives none."""
    with suppress(OSError, RuntimeError), tempfile.NamedTemporaryFile() as file:
        torch.save(adapter, file.name)
        return torch.load(file.name, mmap=True, weights_only=False)
    return adapter
