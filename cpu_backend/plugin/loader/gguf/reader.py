"""The metadata and the tensors of a GGUF model, which may be split into several files."""

import math
import mmap
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType
from numpy.typing import NDArray

from cpu_backend.errors import Refusal

Fetch = Callable[[int, int], None]
"""Makes a range of bytes present in a file that is a stand-in for one on the hub."""

AGAIN = "Download or convert it again."
_REQUIRED: Any = object()
_LEAST_ENTRY_BYTES = 13
_HEADER_STEP = 4 << 20


@dataclass(frozen=True)
class Stored:
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    """In PyTorch's order."""
    read: Callable[[NDArray[np.int64]], NDArray[np.uint8]]
    """Copies the bytes of some rows. All dimensions but the last count as rows."""

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def bits(self) -> float:
        """Of one weight."""
        block, size = gguf.GGML_QUANT_SIZES[self.type]
        return 8 * size / block

    def values(self) -> NDArray[np.float32]:
        return gguf.dequantize(self.read(np.arange(self.rows)), self.type).reshape(self.shape)


class _File(gguf.GGUFReader):
    """The package trusts a header's counts, and takes ten seconds over a large vocabulary."""

    def __init__(self, path: Path, fetch: Fetch | None) -> None:
        self._fetch, self._present = fetch, 0
        self.stored: list[Stored] = []
        super().__init__(path)

    def value(self, key: str) -> Any:
        field = self.fields[key]
        if field.types[0] != GGUFValueType.ARRAY:
            value = field.contents()
            # The shortest decimal, such as 1e-05, is what the model's config had.
            return (
                float(str(np.float32(value))) if field.types[0] == GGUFValueType.FLOAT32 else value
            )
        if field.types[1] != GGUFValueType.STRING:
            return field.parts[-1].tolist()
        raw, at, texts = field.parts[-1].tobytes(), 0, []
        while at < len(raw):
            start = at + 8
            at = start + int.from_bytes(raw[at:start], "little")
            texts.append(raw[start:at].decode(errors="surrogateescape"))
        return texts

    def _reach(self, end: int) -> None:
        if end > len(self.data):
            raise EOFError("its header runs past its end")
        if self._fetch and end > self._present:
            self._fetch(self._present, stop := min(end + _HEADER_STEP, len(self.data)))
            self._present = stop

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._reach(int(offset) + int(count) * np.dtype(dtype).itemsize)
        return super()._get(offset, dtype, count, override_order)

    def _build_fields(self, offs: int, count: int) -> int:
        if self.endianess != gguf.GGUFEndian.LITTLE:
            raise ValueError("it is big-endian, and only little-endian files are read")
        for kind, stated in (("tensors", self.value("GGUF.tensor_count")), ("keys", int(count))):
            if stated * _LEAST_ENTRY_BYTES > len(self.data):
                raise EOFError(f"its header counts {stated} {kind}, more than the file can hold")
        return super()._build_fields(offs, count)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item, count = struct.unpack("<IQ", self._get(orig_offs, np.uint8, 12))
        start = end = orig_offs + 12
        if count > len(self.data) - start:
            raise EOFError(
                f"its header counts {count} items in a list, more than the file can hold"
            )
        if item == GGUFValueType.STRING:
            for _ in range(count):
                self._reach(end + 8)
                end += 8 + struct.unpack_from("<Q", self.data.base, end)[0]
            items = self._get(start, np.uint8, end - start)
        else:
            items = self._get(start, self.gguf_scalar_to_np[GGUFValueType(item)], count)
        return 12 + items.nbytes, [items], [0], [GGUFValueType.ARRAY, GGUFValueType(item)]

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        for field in fields:
            *_, dimensions, (number,), (offset,) = field.parts
            if number not in gguf.GGML_QUANT_SIZES:
                raise Refusal(
                    f"{field.name} has the GGUF type {number}, which the gguf package does not "
                    "know. Choose a file of a standard type, such as Q4_K_M."
                )
            kind, shape = GGMLQuantizationType(number), tuple(dimensions.tolist()[::-1])
            block, size = gguf.GGML_QUANT_SIZES[kind]
            if not shape or not all(shape) or shape[-1] % block:
                raise ValueError(f"{field.name} has the shape {list(shape)}")
            start, width = int(start_offs) + int(offset), shape[-1] // block * size
            stop = start + math.prod(shape[:-1]) * width
            if stop > len(self.data):
                raise EOFError(f"{field.name} ends at byte {stop} of {len(self.data)}")
            self.stored.append(
                Stored(field.name, kind, shape, self._row_reader(start, stop, width))
            )

    def _row_reader(self, start: int, stop: int, width: int) -> Callable[..., NDArray[np.uint8]]:
        def read(rows: NDArray[np.int64]) -> NDArray[np.uint8]:
            if self._fetch:
                self._fetch(start, stop)
            copied = np.asarray(self.data[start:stop]).reshape(-1, width).take(rows, axis=0)
            # The pages stay in the page cache, and do not pile up in this process.
            first = start - start % mmap.PAGESIZE
            self.data.base.madvise(mmap.MADV_DONTNEED, first, stop - first)
            return copied

        return read


class Model:
    def __init__(self, name: str, parts: Sequence[tuple[Path, Fetch | None]]) -> None:
        self.name = name
        files = [
            _open(name if len(parts) == 1 else path.name, path, fetch) for path, fetch in parts
        ]
        self._file = files[0]
        self.keys = set(self._file.fields)
        self.unread = set(self.keys)
        self.tensors = {each.name: each for file in files for each in file.stored}
        count = sum(len(file.stored) for file in files)
        if self.get("split.count", 0) > len(parts):
            raise Refusal(
                f"{name} is one of {self.get('split.count')} parts, and its name does not lead to "
                "the others. Name them all as NAME-00001-of-0000N.gguf, in one folder."
            )
        numbers = [file.value("split.no") if "split.no" in file.fields else 0 for file in files]
        in_order = numbers == list(range(len(files)))
        if not in_order or not len(self.tensors) == count == self.get("split.tensors.count", count):
            raise Refusal(
                f"The tensors of {name} repeat, or its parts do not belong together. {AGAIN}"
            )

    @property
    def architecture(self) -> str:
        return str(self.get("general.architecture"))

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        """A key that starts with a dot belongs to the model's architecture."""
        key = self.architecture + key if key.startswith(".") else key
        self.unread.discard(key)
        if key in self.keys:
            return self._file.value(key)
        if default is _REQUIRED:
            raise Refusal(f"{self.name} lacks the key {key}. {AGAIN}")
        return default

    def has(self, ending: str) -> bool:
        """Whether any block has such a tensor."""
        return any(name.endswith(f".{ending}") for name in self.tensors)


def _open(name: str, path: Path, fetch: Fetch | None) -> _File:
    try:
        return _File(path, fetch)
    except Refusal:
        raise
    except EOFError as error:
        raise Refusal(f"{name} is cut short or damaged: {error}. {AGAIN}") from None
    except (KeyError, ValueError) as error:
        raise Refusal(f"{name} cannot be read as GGUF: {error}. {AGAIN}") from None
    except OSError as error:
        raise Refusal(f"{name} cannot be read: {error}.") from None
