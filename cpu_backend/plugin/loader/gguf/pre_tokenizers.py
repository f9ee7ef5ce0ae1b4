"""How each byte-level vocabulary cuts text into words, by its `tokenizer.ggml.pre`.

A file has only this name. The patterns are those of the models' own tokenizer.json.
"""

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before has left."""
    whole_words: bool = False
    """Whether a word that is a token is taken as it is, whatever the merges would make of it."""
    adds_bos: bool = False
    """For a file that does not say."""


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_CJK = r"[\x{4E00}-\x{9FA5}\x{800}-\x{4E00}\x{AC00}-\x{D7FF}]+"
# The letters that have two cases, as DeepSeek's first tokenizer lists them.
_CASED = """
    41-5A 61-7A B5 C0-D6 D8-F6 F8-1BA 1BC-1BF 1C4-293 295-2AF 370-373 376 377 37B-37D 37F 386
    388-38A 38C 38E-3A1 3A3-3F5 3F7-481 48A-52F 531-556 10A0-10C5 13A0-13F5 13F8-13FD 1C90-1CBA
    1CBD-1CBF 1D00-1D2B 1D6B-1D77 1D79-1D9A 1E00-1F15 1F18-1F1D 1F20-1F45 1F48-1F4D 1F50-1F57 1F59
    1F5B 1F5D 1F5F-1F7D 1F80-1FB4 1FB6-1FBC 1FBE 1FC2-1FC4 1FC6-1FCC 1FD0-1FD3 1FD6-1FDB 1FE0-1FEC
    1FF2-1FF4 1FF6-1FFC 2102 2107 210A-2113 2115 2119-211D 2124 2126 2128 212A-212D 212F-2134 2139
    213C-213F 2145-2149 214E 2183 2184 2C00-2C7B 2C7E-2CE4 2CEB-2CEE 2CF2 2CF3 A640-A66D A680-A69B
    A722-A76F A771-A787 A78B-A78E AB70-ABBF FB00-FB06 FB13-FB17 FF21-FF3A FF41-FF5A 10400-1044F
    104B0-104D3 104D8-104FB 10C80-10CB2 10CC0-10CF2 118A0-118DF 1E900-1E943
"""
_PUNCTUATION = "21-2F 3A-7E FF01-FF0F FF1A-FF5E 2018-201F 3000-3002"


def _one_of(ranges: str) -> str:
    ends = ("-".join(rf"\x{{{end}}}" for end in each.split("-")) for each in ranges.split())
    return f"[{''.join(ends)}]"


def _gpt4(numbers: str, letters: str = r"\p{L}") -> str:
    word, signs = rf"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+", rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join((_CONTRACTION, word, numbers, signs, _SPACES))


def _by_case(numbers: str, ending: str = "") -> str:
    lead, upper, lower = (
        r"[^\r\n\p{L}\p{N}]?",
        r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
        r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
    )
    words = (f"{lead}{upper}*{lower}+{ending}", f"{lead}{upper}+{lower}*{ending}")
    return "|".join((*words, numbers, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES))


_SHARED = {
    "gpt-2 phi-2 mpt olmo roberta-bpe granite-docling": Splitting((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Splitting((_DIGIT, _GPT2)),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "llama-bpe llama3 llama-v3 falcon3": Splitting((_gpt4(_DIGITS),), True, True),
    "dbrx smaug-bpe": Splitting((_gpt4(_DIGITS),)),
    "glm4": Splitting((_gpt4(_DIGITS),), True),
    "qwen2 deepseek-r1-qwen megrez": Splitting((_gpt4(_DIGIT),)),
    "qwen35": Splitting((_gpt4(_DIGIT, r"\p{L}\p{M}"),)),
    "tekken pixtral": Splitting((_by_case(_DIGIT),), True, True),
    "gpt-4o llama4": Splitting((_by_case(_DIGITS, f"{_CONTRACTION}?"),)),
    "deepseek-llm": Splitting(
        (
            r"[\r\n]",
            rf"\s?{_one_of(_CASED)}+",
            rf"\s?{_one_of(_PUNCTUATION)}+",
            r"\s+$",
            _CJK,
            r"\p{N}+",
        )
    ),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    "deepseek-v3": Splitting(
        (
            _DIGITS,
            _one_of("4E00-9FA5 3040-30FF") + "+",
            _one_of("21-2F 3A-40 5B-60 7B-7E")
            + r"[A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
            + _SPACES,
        )
    ),
}
SPLITTINGS = {name: each for names, each in _SHARED.items() for name in names.split()}
