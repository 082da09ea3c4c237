"""The `escape` character of delimited text, as in the exports of MySQL and PostgreSQL."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from packtrain_flow.conversion.array_builders import get_data_bytes

_BACKSLASH = "\\"
_BACKSLASH_NULL = r"\N"
_BACKSLASH_SEQUENCES = frozendict(
    {"0": "\0", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}
)


class EscapeCodec:
    """Decodes and encodes values in which `character` escapes `quote`, `delimiter` and itself.

    A backslash also starts the usual control sequences. Before any other text, it is retained.
    """

    def __init__(self, character: str, delimiter: str, quote: str) -> None:
        self.character = character
        self._delimiter = delimiter
        self._quote = quote
        literals = f"{character}{delimiter}{quote}\r\n'\""
        self._replacements = {character + literal: literal for literal in literals}
        if character == _BACKSLASH:
            for letter, control in _BACKSLASH_SEQUENCES.items():
                self._replacements[character + letter] = control
        self._unquoted_sequence = self._compile_sequences()
        if quote:
            self._replacements[quote * 2] = quote
        self._quoted_sequence = self._compile_sequences()

    def decode_quoted(self, text: str) -> str:
        """Return the value of `text`, which was between quotes."""
        return self._quoted_sequence.sub(self._get_replacement, text)

    def decode_unquoted(self, text: str) -> str | None:
        """Return the value of the unquoted field `text`."""
        if not text or (self.character == _BACKSLASH and text == _BACKSLASH_NULL):
            return None
        return self._unquoted_sequence.sub(self._get_replacement, text)

    def encode_quoted(self, text: pa.Array) -> pa.Array:
        """Escape `text` for use between quotes."""
        return self._escape_characters(text, self._quote)

    def encode_unquoted(self, text: pa.Array, line_end: str) -> pa.Array:
        """Escape `text` for a file without quotes, whose rows end with `line_end`."""
        return self._escape_characters(text, f"{self._delimiter}{line_end}\r\n")

    def _compile_sequences(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self._replacements)))

    def _get_replacement(self, match: re.Match[str]) -> str:
        return self._replacements[match[0]]

    def _escape_characters(self, text: pa.Array, literals: str) -> pa.Array:
        sequences = {literal: sequence for sequence, literal in self._replacements.items()}
        sequences[self._quote] = self.character + self._quote
        data = get_data_bytes(text)
        # The escape character is first, since each replacement adds one.
        for literal in dict.fromkeys(self.character + literals):
            if literal.encode() in data:
                sequence = sequences.get(literal, self.character + literal)
                text = pc.replace_substring(text, literal, sequence)
        return text
