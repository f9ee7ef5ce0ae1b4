"""Where a model's packed matrices are: in files of the store, in private memory, or nowhere."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import torch
from vllm.model_executor.parameter import BasevLLMParameter

from cpu_backend.host import locality
from cpu_backend.kernels import pages, team
from cpu_backend.plugin.artifacts.client import Contents
from cpu_backend.store import Mapped, Store


def view(file: Mapped) -> torch.Tensor:
    return torch.frombuffer(file.buffer, dtype=torch.uint8)


class Matrices:
    """The weights that have a `packed` form, by name, and the file behind each that has one."""

    def __init__(self, weights: dict[str, BasevLLMParameter], files: dict[str, Mapped]) -> None:
        self.weights = weights
        self.files = files

    @property
    def mapped_bytes(self) -> int:
        return sum(file.artifact.size for file in {self.files[name] for name in self._mapped()})

    def contents(self) -> dict[str, Contents]:
        return {name: self._data(name).numpy() for name in self.weights}

    def adopt(self, name: str, file: Mapped) -> None:
        """Read this matrix from its file from now on, and free the private copy."""
        self.files[name] = file
        private = self._data(name)
        # On several nodes, the private copy is where its readers are, and the file may not be.
        if not team.spans_nodes() and private.data_ptr() != file.address:
            self._set(name, view(file))
            pages.release([private])  # Its slab lives on until all in it have been stored.

    def localize(self, nodes: Collection[int]) -> None:
        """Copy each matrix whose shared pages are not where its readers are; pin the rest."""
        where = locality.page_nodes()
        self._copy(
            name
            for name in self._mapped()
            if locality.needs_copy(
                where.get(self.files[name].address, {}), nodes, team.spans_nodes()
            )
        )
        self._pin()

    def detach(self) -> None:
        """Do without the files."""
        self._copy(self._mapped())
        self.files.clear()

    def release(self, store: Store) -> None:
        """Give back the memory of all that have a file. Their addresses stay reserved."""
        pages.release(map(self._data, self._copied()))
        store.in_parallel(Mapped.evict, set(self.files.values()))

    def restore(self, store: Store) -> None:
        """Undo release(). Raises Damaged if a file has changed since."""
        store.in_parallel(Mapped.check, set(self.files.values()))
        for name in self._copied():
            self._fill(self._data(name), name)
        self._pin()

    def discard(self, store: Store) -> None:
        """Give back all memory for good."""
        self.release(store)
        for weight in self.weights.values():
            vars(weight).pop("packed", None)
        self.weights, self.files = {}, {}

    def _pin(self) -> None:
        for name in self._mapped():
            self.files[name].pin()

    def _copy(self, names: Iterable[str]) -> None:
        slabs, copies = pages.Slabs(), {}
        for name in list(names):
            file = self.files[name]
            if file not in copies:
                matrices = sum(len(part.stack) for part in self.weights[name].packed.parts())
                copies[file] = self._fill(slabs.take(file.artifact.size, matrices), name)
            self._set(name, copies[file])
        for name in self._copied():  # Those that adopt() left in place, too.
            self.files[name].leave()

    def _fill(self, data: torch.Tensor, name: str) -> torch.Tensor:
        if team.spans_nodes():
            for part in replace(self.weights[name].packed, data=data).parts():
                pages.claim(part.stack[None], range(len(part.stack)))
        with torch.inference_mode():
            data.copy_(view(self.files[name]))
        self.files[name].leave()
        return data

    def _mapped(self) -> list[str]:
        return [n for n, file in self.files.items() if self._data(n).data_ptr() == file.address]

    def _copied(self) -> list[str]:
        return [n for n, file in self.files.items() if self._data(n).data_ptr() != file.address]

    def _data(self, name: str) -> torch.Tensor:
        return self.weights[name].packed.data

    def _set(self, name: str, data: torch.Tensor) -> None:
        self.weights[name].packed = replace(self.weights[name].packed, data=data)
