"""Checks that each variant's inner loops hold its instructions, and keep their sums in registers.

It reads the libraries that csrc/build.py wrote.
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Tile:
    """In the functions that match, some loop has `least` of an instruction, and none spills."""

    function: str
    instruction: str
    least: int


@dataclass(frozen=True)
class Architecture:
    branch: str
    spill: str  # A store of a vector to the stack.
    variants: dict[str, list[Tile]]


def integers(instruction: str, least: int, widths: Sequence[int] = (4, 8)) -> list[Tile]:
    """The tiles that formats share: fine ones by their dot product, such as Dot4, and coarse."""
    fine = [rf"IntegerTiles<cb::\w*(Dot|Sum)<?{bits}" for bits in widths]
    coarse = ["(Pair|Byte)Tiles<|CoarseUnit<"] * (8 in widths)
    return [Tile(function, instruction, least) for function in (*fine, *coarse)]


FLOATS = "multiply_tile"
YMM_FMA = Tile(FLOATS, r"vfmadd\d+ps .*%ymm", 12)
ZMM_FMA = Tile(FLOATS, r"vfmadd\d+ps .*%zmm", 16)
ZMM_VNNI = [*integers(r"vpdpbusd .*%zmm", 96), Tile("short_tile", r"vpdpwssd .*%zmm", 16)]
FMLA = Tile(FLOATS, r"fmla v\d+\.4s", 16)
VSX = [Tile(FLOATS, "xvmadd[am]sp ", 16), *integers("vmsummbm ", 64)]

ARCHITECTURES = {
    "x86_64": Architecture(
        branch=r"j|ret|call",
        spill=r"v\w+ %[yz]mm\d+,\S*\(%r[sb]p\)",
        variants={
            "avx2": [
                YMM_FMA,
                *integers(r"vpmaddubsw .*%ymm", 64),
                Tile("short_tile", r"vpmaddwd .*%ymm", 12),
            ],
            "avx_vnni": [YMM_FMA, *integers(r"\{vex\} vpdpbusd .*%ymm", 64)],
            "avx512": [ZMM_FMA, *integers(r"vpmaddubsw .*%zmm", 64)],
            "avx512_vnni": [ZMM_FMA, *ZMM_VNNI],
            "avx512_bf16": [
                ZMM_FMA,
                *ZMM_VNNI,
                Tile("Dpbf16Tile|tall_tile", r"vdpbf16ps .*%zmm", 24),
            ],
            "amx": [
                ZMM_FMA,
                *ZMM_VNNI,
                *integers("tdpbsud", 4),
                Tile("multiply_block", "tdpbf16ps", 4),
            ],
        },
    ),
    "aarch64": Architecture(
        branch=r"(b|b\.\w+|blr?|br|[ct]bn?z|ret)( |$)",
        spill=r"stu?[rp] q\d+, .*\[sp",
        variants={
            "neon": [FMLA, *integers(r"smlal2? ", 112, [4]), *integers("sadalp ", 112, [8])],
            "dotprod": [FMLA, *integers("sdot ", 64)],
            "i8mm": [
                FMLA,
                *integers("sdot ", 64),
                *integers("smmla ", 16),
                Tile("BfmmlaTile", "bfmmla ", 24),
            ],
        },
    ),
    "powerpc64le": Architecture(
        branch="b",
        spill=r"p?stx?v\w* .*\br1\b",
        variants={
            "vsx": VSX,
            "vsx3": [*VSX, Tile(FLOATS, "xvcvhpsp ", 8)],
            # Newer binutils put "dm" before the names.
            "mma": [
                *integers("vmsummbm ", 64),
                *integers("(dm)?xvi8ger4", 32),
                Tile("GerTile", "(dm)?xvbf16ger2pp ", 32),
                Tile("GerTile", "(dm)?xvf32gerpp ", 32),
            ],
        },
    ),
}


@dataclass(frozen=True)
class Block:
    """Instructions with no branch in or out, that lie in a loop."""

    function: str
    lines: list[str]

    def places(self, instruction: str) -> list[int]:
        return [i for i, line in enumerate(self.lines) if re.match(instruction, line)]

    def parks(self, store: int, until: int) -> bool:
        """Whether a stack slot is next used after the products: it holds a scale, not a sum."""
        slots = [re.findall(r"-?\w*\((?:%r[sb]p|r1)\)|\[sp.*\]", line) for line in self.lines]
        uses = [i for i, slot in enumerate(slots) if slot and slot == slots[store] and i != store]
        return bool(uses) and min(uses) > until


def loop_blocks(listing: str, branch: str) -> Iterator[Block]:
    for name, body in re.findall(r"^\w+ <(.+)>:\n((?:.+\n)+)", listing, re.MULTILINE):
        found = re.findall(r"^ *(\w+):\t(.+)", body, re.MULTILINE)
        lines = {int(address, 16): " ".join(text.split()) for address, text in found}
        branches = {address for address, text in lines.items() if re.match(branch, text)}
        targets = {at: re.search(r"\b([0-9a-f]+) <", lines[at]) for at in branches}
        jumps = {at: int(target[1], 16) for at, target in targets.items() if target}
        loops = [(start, end) for end, start in jumps.items() if min(lines) <= start <= end]
        entries = set(jumps.values())
        block: list[str] = []
        for address, text in lines.items():
            if block and (address in entries or address in branches):
                if any(start < address <= end for start, end in loops):
                    yield Block(name, block)
                block = []
            if address not in branches:
                block.append(text)


def faults(blocks: list[Block], tile: Tile, spill: str) -> Iterator[str]:
    most = 0
    for block in blocks:
        places = block.places(tile.instruction) if re.search(tile.function, block.function) else []
        most = max(most, len(places))
        stores = [i for i in block.places(spill) if places and places[0] < i < places[-1]]
        if spills := [i for i in stores if not block.parks(i, until=places[-1])]:
            yield f"{block.function} spills: {block.lines[spills[0]]}"
    if most < tile.least:
        yield f"no loop of {tile.function} has {tile.least} of `{tile.instruction}`, only {most}"


def output(*command: str | Path, text: str | None = None) -> str:
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("triple", help="such as x86_64-linux-gnu")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--variants", nargs="+", help="instead of all the tuned ones")
    given = parser.parse_args()
    arch = given.triple.split("-")[0]
    if arch not in ARCHITECTURES:
        print(f"{arch} has no tuned variants")
        return 0
    rules, passed = ARCHITECTURES[arch], True
    for variant in given.variants or rules.variants:
        library = given.directory / f"libcpu_backend_{variant}.so"
        if variant not in rules.variants or not library.is_file():
            parser.error(f"{library} is not a tuned variant for {arch} that was built")
        listing = output(f"{given.triple}-objdump", "-dC", "--no-show-raw-insn", library)
        blocks = list(loop_blocks(listing, rules.branch))
        tiles = rules.variants[variant]
        found = [fault for tile in tiles for fault in faults(blocks, tile, rules.spill)]
        passed &= not found
        print(f"{variant}:", *found or ["the inner loops are sound"], sep="\n  " if found else " ")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
