"""The tokenizer and parser, with R's operators and precedence. No input is executed."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from ratefit.errors import RatefitError

MAX_LENGTH = 50_000
MAX_NESTING = 40

_TOKEN = re.compile(
    r"""\s*(?:
        (?P<number>(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?(?![\w.]))
      | (?P<name>(?:[^\W\d]|\.)[\w.]*)
      | `(?P<quoted>[^`]+)`
      | "(?P<text>[^"]*)" | '(?P<text2>[^']*)'
      | (?P<symbol>\*\*|\|\||[<>=!]=|%in%|[-+*/:^~|&(),=<>])
      | (?P<end>\Z)
    )""",
    re.VERBOSE,
)
_CHARACTER_HINTS = {
    "#": "For an interaction write a:b, or a*b with its main effects.",
    "$": "Name the column alone: it is looked up in the data.",
    "!": "To negate a condition, write (x == 0).",
    **dict.fromkeys("[]", "A list is written c(1, 2), and a column by its name alone."),
    **dict.fromkeys("“”‘’−–∼˜×", "Retype it as plain text: a word processor may have changed it."),
}
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_PRECEDENCE_LEVELS = (("~",), ("||",), ("|",), ("&",), COMPARISONS, ("+", "-"), ("*", "/"), ("%in%",), (":",))
_PRECEDENCE = {
    symbol: precedence for precedence, symbols in enumerate(_PRECEDENCE_LEVELS) for symbol in symbols
}


@dataclass(frozen=True)
class Node:
    """A syntax tree node. Equality ignores whitespace and source position.

    A `chain` is operands joined by operators of one precedence, which keeps long sums shallow.
    `tags` are a chain's operators, or the keywords of a call's arguments ("" where there is none).
    """

    kind: Literal["name", "number", "text", "call", "chain", "sign", "group"]
    value: str = ""
    children: tuple[Node, ...] = ()
    tags: tuple[str, ...] = ()
    source: str = field(default="", compare=False, repr=False)
    start: int = field(default=0, compare=False)
    stop: int = field(default=0, compare=False)

    @property
    def typed(self) -> str:
        return self.value if self.kind == "name" else self.source[self.start : self.stop]

    def make_error(self, message: str) -> RatefitError:
        return _make_syntax_error(self.source, self.start, message)

    def is_call(self, *functions: str) -> bool:
        return self.kind == "call" and self.value in functions

    def is_chain(self, *operators: str) -> bool:
        return self.kind == "chain" and self.tags[0] in operators

    def match_arguments(self, names: tuple[str, ...], required: int) -> dict[str, Node]:
        """Return a call's arguments by name, matched as in R: keywords first, then positions."""
        usage = f"{self.value}() takes {', '.join(names)}"
        arguments: dict[str, Node] = {}
        pairs = sorted(zip(self.tags, self.children, strict=True), key=lambda pair: not pair[0])
        for keyword, argument in pairs:
            name = keyword or next((name for name in names if name not in arguments), "")
            if name not in names or name in arguments:
                raise argument.make_error(f"This argument is unknown, repeated or in excess: {usage}.")
            arguments[name] = argument
        if missing := [name for name in names[:required] if name not in arguments]:
            raise self.make_error(f"The argument {missing[0]} is missing: {usage}.")
        return arguments


def _make_syntax_error(source: str, position: int, message: str) -> RatefitError:
    start = max(0, position - 50)
    excerpt = re.sub(r"[\s\x00-\x1f]", " ", source[start : position + 40])
    return RatefitError(f"{message}\n    {excerpt}\n    {' ' * (position - start)}^")


class _Token(NamedTuple):
    kind: str
    value: str
    start: int
    stop: int


def _tokenize_source(source: str) -> list[_Token]:
    tokens: list[_Token] = []
    while not tokens or tokens[-1].kind != "end":
        position = tokens[-1].stop if tokens else 0
        match = _TOKEN.match(source, position)
        start = position + len(rest := source[position : match.end() if match else None]) - len(rest.lstrip())
        if match is None or match.lastgroup is None:
            if source[start] in "`'\"":
                raise _make_syntax_error(source, start, "This quotation is empty or never closed.")
            remedy = _CHARACTER_HINTS.get(source[start], "Put `backticks` around an unusual column name.")
            raise _make_syntax_error(source, start, f"Invalid token at {source[start]!r}. {remedy}")
        kind = {"quoted": "name", "text2": "text"}.get(match.lastgroup, match.lastgroup)
        value = match[match.lastgroup]
        tokens.append(_Token(kind, "^" if (kind, value) == ("symbol", "**") else value, start, match.end()))
    return tokens


class _Parser:
    def __init__(self, source: str) -> None:
        self.source = source
        self.tokens = _tokenize_source(source)
        self.position = 0

    def get_symbol(self, lookahead: int = 0) -> str:
        token = self.tokens[self.position + lookahead]
        return token.value if token.kind == "symbol" else ""

    def advance_token(self) -> _Token:
        self.position += 1
        return self.tokens[self.position - 1]

    def accept_symbol(self, symbol: str) -> bool:
        is_match = self.get_symbol() == symbol
        self.position += is_match
        return is_match

    def make_error(self, message: str) -> RatefitError:
        return _make_syntax_error(self.source, self.tokens[self.position].start, message)

    def get_span(self, start: int) -> tuple[str, int, int]:
        return self.source, start, self.tokens[self.position - 1].stop

    def parse_binary(self, depth: int, min_precedence: int = 0) -> Node:
        left = self.parse_unary(depth)
        while (precedence := _PRECEDENCE.get(self.get_symbol(), -1)) >= min_precedence:
            operands, operators = [left], []
            while _PRECEDENCE.get(self.get_symbol()) == precedence:
                operators.append(self.advance_token().value)
                operands.append(self.parse_binary(depth + 1, precedence + 1))
            left = Node("chain", "", tuple(operands), tuple(operators), *self.get_span(left.start))
        return left

    def parse_unary(self, depth: int) -> Node:
        if depth > MAX_NESTING:
            raise self.make_error(f"The expression is nested more deeply than the limit of {MAX_NESTING}.")
        if self.get_symbol() in ("+", "-"):
            sign = self.advance_token()
            return Node("sign", sign.value, (self.parse_unary(depth + 1),), (), *self.get_span(sign.start))
        base = self.parse_atom(depth)
        if self.accept_symbol("^"):
            return Node("chain", "", (base, self.parse_unary(depth + 1)), ("^",), *self.get_span(base.start))
        return base

    def parse_atom(self, depth: int) -> Node:
        token = self.tokens[self.position]
        if self.get_symbol() == ":" and self.source[token.start - 1 : token.start] == ":":
            raise self.make_error("Leave out the package's name: write ns(), not splines::ns().")
        if self.accept_symbol("("):
            inner = self.parse_binary(depth + 1)
            self.expect_closing_bracket()
            return Node("group", "", (inner,), (), *self.get_span(token.start))
        if token.kind in ("symbol", "end"):
            raise self.make_error("Expected a name, a number or an opening bracket.")
        self.advance_token()
        if token.kind == "name" and self.accept_symbol("("):
            return self.parse_call(token, depth)
        kind: Literal["name", "number", "text"]
        kind = "name" if token.kind == "name" else "number" if token.kind == "number" else "text"
        return Node(kind, token.value, (), (), *self.get_span(token.start))

    def parse_call(self, function: _Token, depth: int) -> Node:
        keywords: list[str] = []
        arguments: list[Node] = []
        while self.get_symbol() != ")" and (not arguments or self.accept_symbol(",")):
            has_keyword = self.tokens[self.position].kind == "name" and self.get_symbol(1) == "="
            keywords.append(self.advance_token().value if has_keyword else "")
            self.position += has_keyword
            arguments.append(self.parse_binary(depth + 1))
        self.expect_closing_bracket()
        if function.value in ("sin", "cos"):
            arguments = [_substitute_pi(argument) for argument in arguments]
        return Node("call", function.value, tuple(arguments), tuple(keywords), *self.get_span(function.start))

    def expect_closing_bracket(self) -> None:
        if not self.accept_symbol(")"):
            raise self.make_error("Expected a closing bracket or an operator.")


def _substitute_pi(node: Node) -> Node:
    """In an angle, pi without backticks is the constant. Elsewhere it is a column."""
    if node.kind == "name" and node.source[node.start : node.stop] == "pi":
        return replace(node, kind="number", value=repr(math.pi))
    return replace(node, children=tuple(map(_substitute_pi, node.children)))


def parse_expression(source: str) -> Node:
    if len(source) > MAX_LENGTH:
        raise RatefitError(f"The text has {len(source):,} characters; the limit is {MAX_LENGTH:,}.")
    parser = _Parser(source)
    tree = parser.parse_binary(0)
    if parser.tokens[parser.position].kind != "end":
        raise parser.make_error(
            "Expected an operator such as + or ~. Put `backticks` around a column name with spaces."
        )
    return tree
