"""Rebuilds a GGUF model's tokenizer for the `tokenizers` library."""

import json
import re
from collections.abc import Iterable
from typing import Any

from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from cpu_backend.errors import Refusal
from cpu_backend.plugin.loader.gguf.pre_tokenizers import SPLITTINGS
from cpu_backend.plugin.loader.gguf.reader import Model

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_ROLES = {
    "bos": "bos",
    "eos": "eos",
    "unk": "unknown",
    "pad": "padding",
    "sep": "seperator",
    "cls": "cls",
    "mask": "mask",
}
_USUAL_IDS = {
    "llama": {"unk": 0, "bos": 1, "eos": 2},
    "bert": {"pad": 0, "unk": 100, "bos": 101, "sep": 102, "mask": 103},
    "t5": {"eos": 1, "unk": 2},
}
# A file names one or two tokens that end an answer. Others are known by their text.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<eos>", "<|return|>", "<|call|>"),
)


class Vocabulary:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.kind: str = self._get("model", "none")
        self.tokens: list[str] = self._get("tokens", [])
        self.types: list[int] = self._get("token_type", [TokenType.NORMAL] * len(self.tokens))
        stated = {role: self._get(f"{key}_token_id", None) for role, key in _ROLES.items()}
        ids = _USUAL_IDS.get(self.kind, {}) | {
            role: n for role, n in stated.items() if n is not None
        }
        self.ids = {role: n for role, n in ids.items() if 0 <= n < len(self.tokens)}

    def stop_ids(self) -> list[int]:
        ends = set(_ENDS)
        if "<|return|>" in self.tokens:  # In gpt-oss, this ends a message inside an answer.
            ends.remove("<|end|>")
        named = [
            self.ids.get("eos"),
            *(self._get(f"{role}_token_id", None) for role in ("eot", "eom")),
        ]
        found = (n for n, token in enumerate(self.tokens) if token in ends)
        return [
            n
            for n in dict.fromkeys((*named, *found))
            if n is not None and 0 <= n < len(self.tokens)
        ]

    def files(self) -> dict[str, str]:
        """What transformers reads a tokenizer from."""
        tokenizer = self.build()
        settings: dict[str, Any] = {
            f"{role}_token": self.tokens[n] for role, n in self.ids.items() if self._is_added(n)
        }
        settings |= {"tokenizer_class": "TokenizersBackend", "clean_up_tokenization_spaces": False}
        files = {
            "tokenizer.json": tokenizer.to_str(),
            "tokenizer_config.json": json.dumps(settings),
        }
        if template := self._model.get("tokenizer.chat_template", None):
            files["chat_template.jinja"] = template
        for name in ("tool_use", "rag"):
            if template := self._model.get(f"tokenizer.chat_template.{name}", None):
                files[f"additional_chat_templates/{name}.jinja"] = template
        return files

    def build(self) -> Tokenizer:
        builders = {
            "gpt2": self._byte_level,
            "llama": self._sentencepiece,
            "gemma4": self._merges_over_text,
            "bert": self._wordpiece,
            "t5": self._unigram,
        }
        if self.kind not in builders:
            raise self._refusal(f"a tokenizer of the kind {self.kind}")
        if (scheme := self._get("metaspace.prepend_scheme", None)) not in (None, "never", "always"):
            raise self._refusal(f"a tokenizer that puts a space before the {scheme} word")
        is_text = not re.search("[\udc80-\udcff]", "".join(self.tokens))
        if not is_text or not 0 < len(set(self.tokens)) == len(self.tokens) == len(self.types):
            raise self._refusal("a list of tokens that is empty, repeats a token or is not UTF-8")
        tokenizer = builders[self.kind]()
        if self._get("normalizer.nfc", False):
            steps = filter(None, (normalizers.NFC(), tokenizer.normalizer))
            tokenizer.normalizer = normalizers.Sequence(list(steps))
        # The file does not say that Phi-3's markers swallow the spaces after them.
        strips = self.kind == "llama" and self._model.architecture == "phi3"
        tokenizer.add_tokens(
            [
                AddedToken(
                    token,
                    normalized=False,
                    special=self.types[n] != TokenType.USER_DEFINED,
                    rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
                )
                for n, token in enumerate(self.tokens)
                if self._is_added(n)
            ]
        )
        return tokenizer

    def _byte_level(self) -> Tokenizer:
        name = self._get("pre", "default")
        if name not in SPLITTINGS:
            raise self._refusal(f"the pre-tokenizer {name}")
        splitting = SPLITTINGS[name]
        tokenizer = Tokenizer(self._bpe(self._merges(), ignore_merges=splitting.whole_words))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                *(pre_tokenizers.Split(Regex(each), "isolated") for each in splitting.patterns),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        tokenizer.decoder = decoders.ByteLevel()
        return self._framed(tokenizer, self._get("add_bos_token", splitting.adds_bos))

    def _sentencepiece(self) -> Tokenizer:
        """It joins the pair that gives the best token, and of equal ones the leftmost."""
        scores = self._scores()
        pieces = {
            t
            for t, kind in zip(self.tokens, self.types, strict=True)
            if kind in (TokenType.NORMAL, TokenType.USER_DEFINED)
        }
        ranked = sorted(
            (-score, -cut, token[:cut], token[cut:])
            for token, score in zip(self.tokens, scores, strict=True)
            if token in pieces
            for cut in range(1, len(token))
            if token[:cut] in pieces and token[cut:] in pieces
        )
        if len({score for score, *_ in ranked}) == 1 < len(ranked):
            raise self._refusal("a SentencePiece vocabulary that has lost its scores")
        tokenizer = self._over_text(
            [each[2:] for each in ranked], self._get("add_space_prefix", True)
        )
        return self._framed(tokenizer, self._get("add_bos_token", True))

    def _merges_over_text(self) -> Tokenizer:
        """Gemma 4 needs its first token, though early files say otherwise."""
        return self._framed(self._over_text(self._merges(), adds_space=False), adds_bos=True)

    def _over_text(self, merges: Iterable[tuple[str, str]], adds_space: bool) -> Tokenizer:
        unknown = self.tokens[self.ids["unk"]] if "unk" in self.ids else None
        tokenizer = Tokenizer(self._bpe(merges, unk_token=unknown, byte_fallback=True))
        encoding: list[Any] = [normalizers.Replace(" ", _SPACE)]
        decoding: list[Any] = [
            decoders.Replace(_SPACE, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
        ]
        if adds_space:
            encoding.insert(0, normalizers.Prepend(_SPACE))
            decoding.append(decoders.Strip(" ", 1, 0))
        tokenizer.normalizer = normalizers.Sequence(encoding)
        tokenizer.decoder = decoders.Sequence(decoding)
        return tokenizer

    def _wordpiece(self) -> Tokenizer:
        """The file marks the pieces that start a word, and the library those that do not."""
        self.tokens = [
            token[1:] if token.startswith(_SPACE) else token if self._is_added(n) else f"##{token}"
            for n, token in enumerate(self.tokens)
        ]
        numbers = {token: n for n, token in enumerate(self.tokens)}
        tokenizer = Tokenizer(models.WordPiece(numbers, unk_token=self.tokens[self.ids["unk"]]))
        # Early files do not say. A vocabulary with capitals is for text that keeps them.
        has_capitals = "A" in numbers and "The" in numbers
        lowercase = self._get("normalizer.lowercase", not has_capitals)
        strips = self._get("normalizer.strip_accents", lowercase)
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strips)
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece()
        ends = (
            (self.tokens[n], n) for n in (self.ids["sep"], self.ids.get("cls", self.ids["bos"]))
        )
        tokenizer.post_processor = processors.BertProcessing(*ends)
        return tokenizer

    def _unigram(self) -> Tokenizer:
        pieces = list(zip(self.tokens, self._scores(), strict=True))
        tokenizer = Tokenizer(models.Unigram(pieces, self.ids["unk"], byte_fallback=False))
        if table := self._get("precompiled_charsmap", None):
            tokenizer.normalizer = normalizers.Precompiled(bytes(each % 256 for each in table))
        scheme = "always" if self._get("add_space_prefix", False) else "never"
        steps: list[Any] = [pre_tokenizers.Metaspace(prepend_scheme=scheme)]
        if self._get("remove_extra_whitespaces", False):
            steps.insert(0, pre_tokenizers.WhitespaceSplit())
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)
        return self._framed(tokenizer, self._get("add_bos_token", False), adds_eos=True)

    def _framed(self, tokenizer: Tokenizer, adds_bos: bool, adds_eos: bool = False) -> Tokenizer:
        first = ["bos"] * adds_bos
        last = ["eos"] * self._get("add_eos_token", adds_eos)
        if lacking := {*first, *last} - self.ids.keys():
            raise self._refusal(f"a tokenizer that adds a {min(lacking)} token but names none")
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[*first, "$A", *last],
            pair=[*first, "$A", *last, *(last or first), "$B", *last],
            special_tokens=[
                {"id": role, "ids": [self.ids[role]], "tokens": [self.tokens[self.ids[role]]]}
                for role in (*first, *last)
            ],
        )
        return tokenizer

    def _bpe(self, merges: Iterable[tuple[str, str]], **options: Any) -> models.BPE:
        """A merge may lead to an added token whose text the converter has rewritten."""
        numbers = {token: n for n, token in enumerate(self.tokens)}
        usable = [(a, b) for a, b in merges if a in numbers and b in numbers and a + b in numbers]
        return models.BPE(numbers, usable, **options)

    def _merges(self) -> list[tuple[str, str]]:
        if not (merges := self._get("merges", None)):
            raise self._refusal("a BPE vocabulary without merges")
        return [(each[: (cut := each.find(" ", 1))], each[cut + 1 :]) for each in merges]

    def _scores(self) -> list[float]:
        if len(scores := self._get("scores", [])) != len(self.tokens):
            raise self._refusal("a SentencePiece vocabulary without scores")
        return scores

    def _is_added(self, number: int) -> bool:
        """Whether a token is found in the text before that is cut into words."""
        return (
            self.types[number] in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
            or self.tokens[number] in _ENDS
        )

    def _get(self, key: str, default: Any) -> Any:
        return self._model.get(f"tokenizer.ggml.{key}", default)

    def _refusal(self, what: str) -> Refusal:
        return Refusal(
            f"{self._model.name} has {what}, which cpu-backend cannot reproduce. Give --tokenizer "
            "the name or folder of the model that the file was converted from."
        )
