"""Working out + − × ÷ exactly, from a syntax tree. The text is never executed."""

import ast
import operator
import re
from fractions import Fraction

_ALLOWED = re.compile(r"[0-9.+\-*/() ]{1,200}")
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_SPELLINGS = str.maketrans("×÷−", "*/-")


def evaluate(text: str) -> Fraction | None:
    """None for anything but a short expression of numbers, brackets and the four operations, or a division by 0."""
    text = " ".join(re.sub(r"\\times|\\cdot", "*", text).replace("\\div", "/").translate(_SPELLINGS).split())
    try:
        return _value(ast.parse(text, mode="eval").body, text) if _ALLOWED.fullmatch(text) else None
    except (SyntaxError, ValueError, ZeroDivisionError):
        return None


def _value(node: ast.expr, text: str) -> Fraction:
    match node:
        case ast.Constant(int() | float()):
            return Fraction(text[node.col_offset : node.end_col_offset])
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand, text)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(left, text), _value(right, text))
    raise ValueError(text)
