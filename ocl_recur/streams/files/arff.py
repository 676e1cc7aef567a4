"""A parser of Weka's ARFF format. Existing libraries do not support dates, row weights or trailing comments."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

TOKEN_PATTERN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|%.*|[{}]|[^\s,{}%]+|(?<=,)(?=\s*,)""")
NUMERIC_TYPES, QUOTES = ("numeric", "real", "integer"), "'\""
ESCAPE_SEQUENCES = {"n": "\n", "r": "\r", "t": "\t"}
JAVA_TO_STRPTIME = {"yyyy": "%Y", "yy": "%y", "MMMM": "%B", "MMM": "%b", "EEEE": "%A", "y": "%Y", "M": "%m", "d": "%d"}
JAVA_TO_STRPTIME |= {"H": "%H", "h": "%I", "m": "%M", "s": "%S", "S": "%f", "a": "%p", "E": "%a", "Z": "%z", "X": "%z"}
JAVA_TO_STRPTIME |= {"z": "%Z", "D": "%j"}
TokenizedLines = Iterator[tuple[int, list[str]]]


class Attribute(NamedTuple):
    """A column, as an `@attribute` line declares it."""

    name: str
    is_numeric: bool
    categories: dict[str, None]
    """The declared values of a nominal attribute, as an ordered set. Empty for other types."""
    date_format: str | None


def tokenize_lines(lines: Iterable[str]) -> TokenizedLines:
    """Yield the line number (from 1) and the tokens of each line, without comments. Empty lines are skipped."""
    for line_number, line in enumerate(lines, 1):
        tokens = TOKEN_PATTERN.findall(line)
        if tokens := tokens[:-1] if tokens and tokens[-1].startswith("%") else tokens:
            yield line_number, tokens


def parse_attributes(lines: TokenizedLines) -> list[Attribute]:
    """Consume `lines` up to and including `@data`, and return the declared attributes."""
    attributes: list[Attribute] = []
    for line_number, (keyword, *tokens) in lines:
        type_name = tokens[1].lower() if keyword.lower() == "@attribute" and len(tokens) > 1 else ""
        if keyword.lower() == "@data":
            return attributes
        if type_name in (*NUMERIC_TYPES, "string", "date", "{"):
            name = _unquote_token(tokens[0])
            categories = dict.fromkeys(map(_unquote_token, tokens[2:-1] if type_name == "{" else ()))
            date_format = _to_strptime_format(_unquote_token(" ".join(tokens[2:]))) if type_name == "date" else None
            attributes.append(Attribute(name, type_name in NUMERIC_TYPES, categories, date_format or None))
        elif keyword.lower() != "@relation":
            raise ValueError(f"line {line_number} declares no numeric, nominal, string or date attribute")
    raise ValueError("the file has no @data line")


def parse_rows(lines: TokenizedLines, attributes: list[Attribute]) -> Iterator[list[str | None]]:
    """Yield the cells of each dense or sparse row, followed by its weight. A missing cell or weight is None."""
    sparse_defaults = [
        "0" if attribute.is_numeric else next(iter(attribute.categories), None) for attribute in attributes
    ]
    nominal_attributes = [(index, attribute) for index, attribute in enumerate(attributes) if attribute.categories]
    for line_number, tokens in lines:
        has_weight = len(tokens) > 3 and tokens[-3] == "{"
        tokens, weight = (tokens[:-3], tokens[-2]) if has_weight else (tokens, None)
        row = [None if text in ("?", "") else _unquote_token(text) if text[0] in QUOTES else text for text in tokens]
        if tokens[0] == "{":  # a sparse row: {index value, index value, ...}
            index_tokens = tokens[1:-1:2]
            has_valid_indices = all(token.isdecimal() and int(token) < len(attributes) for token in index_tokens)
            if len(tokens) % 2 or tokens[-1] != "}" or not has_valid_indices:
                raise ValueError(f"line {line_number} must contain pairs of an attribute index and a value")
            row, values = list(sparse_defaults), row[2::2]
            for token, value in zip(index_tokens, values, strict=True):
                row[int(token)] = value
        if len(row) != len(attributes):
            raise ValueError(f"line {line_number} should have {len(attributes)} values, but has {len(row)}")
        for index, attribute in nominal_attributes:
            if row[index] is not None and row[index] not in attribute.categories:
                raise ValueError(f"line {line_number} has {row[index]!r}, which is not declared for {attribute.name!r}")
        yield [*row, weight]


def _unquote_token(token: str) -> str:
    if len(token) < 2 or token[0] not in QUOTES or token[-1] != token[0]:
        return token
    return re.sub(r"\\(.)", lambda match: ESCAPE_SEQUENCES.get(match[1], match[1]), token[1:-1])


def _to_strptime_format(java_format: str) -> str:
    """Convert a pattern of Java's `SimpleDateFormat` to a `strptime` format.

    >>> _to_strptime_format("dd/MM/yyyy'T'HH:mm")
    '%d/%m/%YT%H:%M'
    """
    return re.sub(
        r"'(.*?)'|([a-zA-Z])\2*",
        lambda match: match[1] or JAVA_TO_STRPTIME.get(match[0]) or JAVA_TO_STRPTIME.get(match[2], ""),
        java_format,
    )
