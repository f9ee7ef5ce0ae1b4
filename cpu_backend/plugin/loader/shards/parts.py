"""The files of a sharded checkpoint: their names, and the label in the header of each."""

import json
import re
import string
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path, PurePath

import torch
from safetensors import safe_open
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.model_loader import ShardedStateLoader

from cpu_backend.errors import Refusal

FORMAT = 1
_KEY = "cpu_backend_shards"


@dataclass(frozen=True)
class Label:
    save: str
    """A random name that all parts of one save share."""
    ranks: list[int]
    """The tensor-parallel and the pipeline-parallel size."""
    rank: list[int]
    part: int
    parts: int
    """Of this rank."""
    checksums: dict[str, int]

    def metadata(self) -> dict[str, str]:
        return {_KEY: json.dumps({"format": FORMAT, **asdict(self)})}

    @classmethod
    def of(cls, file: Path, metadata: dict[str, str] | None) -> "Label | None":
        """None for a file from before there were labels, or from another program."""
        if _KEY not in (metadata or {}):
            return None
        try:
            fields = json.loads((metadata or {})[_KEY])
            if (found := fields.pop("format")) == FORMAT:
                return cls(**fields)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise Refusal(f"The header of {file} is damaged. Save the shards again.") from error
        raise Refusal(
            f"{file} has the shard format {found}, and this cpu-backend reads {FORMAT}. Upgrade "
            "it, or save the shards again."
        )


def metadata_of(file: Path) -> dict[str, str]:
    with safe_open(file, framework="pt") as opened:
        return opened.metadata() or {}


def checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data)


def own_rank() -> list[int]:
    return [get_tp_group().rank_in_group, get_pp_group().rank_in_group]


def rank_counts() -> list[int]:
    return [get_tp_group().world_size, get_pp_group().world_size]


def plain_name(name: str) -> str:
    """A tensor's name in a model without LoRA's layers."""
    return name.replace(".base_layer.", ".")


class Pattern:
    """vLLM's pattern for the names of parts, such as model-rank-{rank}-part-{part}.safetensors."""

    def __init__(self, text: str | None) -> None:
        self.text = text or ShardedStateLoader._get_default_pattern()
        example = PurePath(self.name(0))  # vLLM refuses a pattern that ranks would share.
        if example.is_absolute() or ".." in example.parts:
            raise Refusal(f"The pattern {text} leads out of the folder. Give a file name.")
        pieces = [piece[:2] for piece in string.Formatter().parse(self.text)]
        self._fields = ["tp_rank" if field == "rank" else field for _, field in pieces if field]
        self._expression = re.compile(
            "".join(re.escape(literal) + (r"(\d+)" if field else "") for literal, field in pieces)
        )
        self._glob = "/".join("*" * len(example.parts))

    @property
    def numbers_parts(self) -> bool:
        return "part" in self._fields

    def name(self, part: int) -> str:
        """Of one of this rank's parts."""
        return ShardedStateLoader._render_default_pattern(self.text, part=part)

    def files(self, folder: Path) -> dict[str, Path]:
        """Of any rank, by name."""
        found = {str(file.relative_to(folder)): file for file in folder.glob(self._glob)}
        return {name: found[name] for name in sorted(found) if self._expression.fullmatch(name)}

    def place(self, name: str) -> tuple[list[int], int]:
        """The rank and the part that a name stands for."""
        match = self._expression.fullmatch(name)
        assert match is not None
        given = dict(zip(self._fields, map(int, match.groups()), strict=True))
        return [given.get("tp_rank", 0), given.get("pp_rank", 0)], given.get("part", 0)
