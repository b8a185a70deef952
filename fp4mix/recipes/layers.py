"""A rule's `layers`: numbers and ranges such as `0-3, -1`, or a condition on the layer i and the count n."""

import ast
import operator
import re
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

from fp4mix.errors import InputError

MAX_CONDITION_CHARACTERS = 300

_ADVICE = "Write numbers and ranges, like `0-3, 10, -1`, or a condition, like `i < n // 8 or i % 3 == 2`."
_SPAN = re.compile(r"([0-9]{1,6}) ?[-–] ?([0-9]{1,6})|(-?[0-9]{1,6})")
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}

Test = Callable[[int, int], bool]


@cache
def parse_layers(text: str) -> Test:
    """A test of (layer, layer count). Raises ValueError for anything but the two forms."""
    spans = parse_spans(text)
    if spans is not None:
        return lambda i, n: any(first <= i <= last or first == i - n for first, last in spans)
    if len(text) > MAX_CONDITION_CHARACTERS:
        raise ValueError(f"`layers` is over the limit of {MAX_CONDITION_CHARACTERS} characters.")
    # Only these characters reach Python's parser, and nothing reaches `eval`.
    if not re.fullmatch(r"[a-z0-9 ()<>=!+*/%-]+", text):
        raise ValueError(f"`layers: {text}` is not understood. {_ADVICE}")
    try:
        condition = _condition(ast.parse(re.sub(r"(?<=[0-9])(?=[a-z])", " ", text), mode="eval").body)
    except SyntaxError:
        raise ValueError(f"`layers: {text}` is not understood. {_ADVICE}") from None

    def test(i: int, n: int) -> bool:
        try:
            return condition(i, n)
        except ZeroDivisionError:
            raise InputError(f"`layers: {text}` divides by zero at i = {i}, n = {n}. Reword it.") from None

    return test


@cache
def parse_spans(text: str) -> tuple[tuple[int, int], ...] | None:
    """The first and last layer of each item, or None when the text is not such a list."""
    spans = []
    for item in text.split(","):
        if not (found := _SPAN.fullmatch(item.strip())):
            return None
        first, last = int(found[1] or found[3]), int(found[2] or found[3])
        if first > last:
            raise ValueError(f"the range {first}-{last} runs backwards. Write {last}-{first}.")
        spans.append((first, last))
    return tuple(spans)


def _condition(node: ast.expr) -> Test:
    match node:
        case ast.BoolOp(op=op, values=values):
            parts, join = [_condition(value) for value in values], all if isinstance(op, ast.And) else any
            return lambda i, n: join(part(i, n) for part in parts)
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            inner = _condition(operand)
            return lambda i, n: not inner(i, n)
        case ast.Compare(left=left, ops=ops, comparators=rest) if all(type(op) in _COMPARISONS for op in ops):
            pairs = pairwise(_number(term) for term in (left, *rest))
            steps = [(_COMPARISONS[type(op)], *pair) for op, pair in zip(ops, pairs, strict=True)]
            return lambda i, n: all(compare(a(i, n), b(i, n)) for compare, a, b in steps)
    raise ValueError(f"`{ast.unparse(node)}` in `layers` is not a comparison. {_ADVICE}")


def _number(node: ast.expr) -> Callable[[int, int], int]:
    match node:
        case ast.Name(id="i"):
            return lambda i, n: i
        case ast.Name(id="n"):
            return lambda i, n: n
        case ast.Constant(value=int(value)):
            return lambda i, n: value
        case ast.BinOp(op=ast.Div()):
            raise ValueError("`/` in `layers` leaves the rounding open. Write `//`, which rounds down.")
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
            apply, a, b = _ARITHMETIC[type(op)], _number(left), _number(right)
            return lambda i, n: apply(a(i, n), b(i, n))
    raise ValueError(
        f"`{ast.unparse(node)}` is not allowed in `layers`. Use i, n, whole numbers and + - * // %."
    )
