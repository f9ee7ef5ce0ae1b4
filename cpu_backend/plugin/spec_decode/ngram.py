"""Drafts from a request's own text: what followed its last tokens when they came before."""

from collections.abc import Iterable

from cpu_backend.plugin.spec_decode.policy import Guess

# After a match of this length, the next token is as likely to match as not.
_EVEN_ODDS = 2.5
# A copy of this many tokens is taken to go on after an edit of a few.
_LEAST_COPIED, _LONGEST_EDIT = 5, 3


class Text:
    """One request's tokens as the characters of a string, which Python searches natively."""

    def __init__(self, vocab_size: int) -> None:
        self._tokens, self._vocab_size = "", vocab_size

    def __len__(self) -> int:
        return len(self._tokens)

    def extend(self, tokens: Iterable[int]) -> None:
        """A media placeholder may lie outside the vocabulary. All such become one character."""
        self._tokens += "".join([chr(min(token, self._vocab_size)) for token in tokens])

    def find_repeat(self, least: int, most: int) -> tuple[int, int] | None:
        """The end and length of the longest, and then latest, earlier copy of the last tokens."""
        text, found = self._tokens, None
        length, end = least, len(text) - 1
        while length <= most and (start := text.rfind(text[-length:], 0, end)) >= 0:
            end = start + length
            while length < min(most, end) and text[end - length - 1] == text[-length - 1]:
                length += 1
            found = end, length
            length += 1
        return found

    def find_rest_of_copy(self) -> tuple[int, int] | None:
        """Where a copy goes on after an edit, and the length of a match that is as sure."""
        text = self._tokens
        for edited in range(1, _LONGEST_EDIT + 1):
            copied = text[-edited - _LEAST_COPIED : -edited]
            if len(copied) == _LEAST_COPIED and (start := text.rfind(copied, 0, -edited - 1)) >= 0:
                end = start + _LEAST_COPIED
                if (again := text.find(text[-1], end, min(end + _LONGEST_EDIT, len(text) - 1))) > 0:
                    return again + 1, 4
                return (end + 1, 2) if edited == 1 else None
        return None

    def guess(self, least: int, most: int, count: int) -> Guess:
        guess = Guess()
        if repeat := self.find_repeat(least, most) or self.find_rest_of_copy():
            end, length = repeat
            # A match that is close to the end goes on in its own drafts.
            following = self._tokens[end : end + count] * count
            for matched, token in enumerate(map(ord, following[:count]), length):
                if token == self._vocab_size:
                    break
                guess.add(token, matched / (matched + _EVEN_ODDS))
        return guess
