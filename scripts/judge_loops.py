"""Predicts with llvm-mca what share of each matrix unit's peak the quantized prefill reaches.

It reads what scripts/cross_test.sh built. One tile's work on 256 inputs is put together from the
compiled code: its products, their scaling, and its share of unpacking 4-bit weights for 128 rows.
The peak is the same model's rate for the loop in peak.cpp. Caches and branches are not modelled.
"""

import argparse
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from check_loops import ARCHITECTURES, output

TARGET = 0.6
ROWS = 128


@dataclass(frozen=True)
class Work:
    """In a function that matches, the code between two branches that has most of an instruction."""

    function: str
    instruction: str
    count: float
    """How many of those one tile needs."""


@dataclass(frozen=True)
class Unit:
    arch: str
    variant: str
    cpu: str
    works: tuple[Work, ...]
    """The products come first."""


UNPACK = r"CoarseProduct<cb::RotatedFormat<4> >::many_rows"
PAIRING = r"ByteTiles<256, .*>::multiply"
VNNI = r"ByteTiles<256, .*>::tile<{}>"
AMX = r"CoarseUnit<.*RunScaler<256, .*::block<true"
MMLA = r"CoarseUnit<.*RunScaler<256, .*::tile<2>"
GER = r"CoarseUnit<.*RunScaler<256, .*::tile<2, 2>"


def tile(function: str, product: str, count: int, convert: str, rows: int, vectors: int,
         unpack: str, *more: Work) -> tuple[Work, ...]:  # fmt: skip
    return (
        Work(function, product, count),
        Work(function, convert, rows * vectors),
        Work(UNPACK, unpack, 64 * vectors * rows / ROWS),
        *more,
    )


ZMM_VNNI = tile(VNNI.format(8), "vpdpbusd", 1024, "vcvtdq2ps", 8, 2, "vpmullw")
YMM_VNNI = tile(VNNI.format(4), r"\{vex\} vpdpbusd", 512, "vcvtdq2ps", 4, 2, "vpmullw")
I8MM = tile(MMLA, "smmla", 512, "scvtf", 4, 4, "mul v", Work(PAIRING, "zip[12]", 256 * 4 / ROWS))
UNITS = (
    Unit(
        "x86_64", "amx", "sapphirerapids", tile(AMX, "tdpbsud", 16, "vcvtdq2ps", 32, 2, "vpmullw")
    ),
    Unit("x86_64", "avx512_vnni", "icelake-server", ZMM_VNNI),
    Unit("x86_64", "avx512_bf16", "znver4", ZMM_VNNI),
    Unit("x86_64", "avx_vnni", "alderlake", YMM_VNNI),
    Unit("aarch64", "i8mm", "neoverse-v1", I8MM),
    Unit("aarch64", "i8mm", "neoverse-v2", I8MM),
    Unit(
        "ppc64le",
        "mma",
        "pwr10",
        tile(GER, "(dm)?xvi8ger4pp", 512, "xvcvsxwsp|vcfsx", 8, 4, "vmladduhm"),
    ),
)


def passage(listing: str, branch: str, work: Work) -> tuple[list[str], int]:
    """With its count of the instruction."""
    passages: list[list[str]] = []
    for name, body in re.findall(r"^\w+ <(.+)>:\n((?:.+\n)+)", listing, re.MULTILINE):
        if re.search(work.function, name):
            passages.append([])
            targets = set(re.findall(r"\b([0-9a-f]+) <", body))
            for address, text in re.findall(r"^ *(\w+):\t(.+)", body, re.MULTILINE):
                line = " ".join(re.sub(r"( # |//).*", "", text).split())
                if address in targets or re.match(branch, line):
                    passages.append([])
                if not re.match(branch, line) and "<" not in line and "nop" not in line:
                    passages[-1].append(line)
    counted = [(each, sum(bool(re.match(work.instruction, x)) for x in each)) for each in passages]
    best = max(counted, key=lambda pair: pair[1], default=([], 0))
    if not best[1]:
        sys.exit(f"No function like {work.function} has `{work.instruction}`.")
    return best


def cycles(lines: list[str], unit: Unit, triple: str, program: str) -> float:
    """For each pass of a loop."""
    code = "\n".join(lines)
    if unit.arch == "ppc64le":  # LLVM takes registers as plain numbers.
        code = re.sub(r"\b(?:vs|v|r|a|f|dm)(\d+)\b", r"\1", code.replace("dmx", "x"))
        code = re.sub(r"xxmr (\d+),(\d+)", r"xxlor \1,\2,\2", code)
    flags = (f"-mtriple={triple}", f"-mcpu={unit.cpu}", "-iterations=20", "-all-views=0")
    report = output(program, *flags, "-summary-view", text=code)
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / 20


def share_of_peak(unit: Unit, builds: Path, program: str) -> float:
    arch = unit.arch.replace("ppc64le", "powerpc64le")
    triple, branch = f"{arch}-linux-gnu", ARCHITECTURES[arch].branch
    library = builds / unit.arch / f"libcpu_backend_{unit.variant}.so"
    listing = output(f"{triple}-objdump", "-dC", "--no-show-raw-insn", library)
    # Each passage is spread evenly among the others, over enough tiles to need whole ones.
    tiles, placed = 4, []
    for work in unit.works:
        lines, count = passage(listing, branch, work)
        passes = max(1, round(tiles * work.count / count))
        placed += [((i + 0.5) / passes, lines) for i in range(passes)]
    trace = [line for _, lines in sorted(placed) for line in lines]
    products = unit.works[0]
    bare, count = passage(
        listing, branch, Work("spin_bytes|CoarseUnit<.*::spin", products.instruction, 1)
    )
    peak = 50 * count / cycles(50 * bare, unit, triple, program)
    return tiles * products.count / cycles(trace, unit, triple, program) / peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--builds", type=Path, default=Path(__file__).parents[1] / "build" / "cross"
    )
    parser.add_argument("--llvm-mca", default="llvm-mca", help="of version 19 or later")
    given = parser.parse_args()
    shares = [share_of_peak(unit, given.builds, given.llvm_mca) for unit in UNITS]
    for unit, share in zip(UNITS, shares, strict=True):
        print(f"{unit.variant} on {unit.cpu}: {share:.0%} of the peak, target {TARGET:.0%}")
    return int(min(shares) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
