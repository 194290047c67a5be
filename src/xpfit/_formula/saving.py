"""A formula as data.

Predictions evaluate its expressions, so a file may hold only arithmetic on columns and calls of known
transforms. That is checked when it is written, and again when it is read.
"""

from __future__ import annotations

import ast
import re
from typing import Any

import numpy as np

from xpfit._formula.design import Formula
from xpfit._formula.evaluation import Scope
from xpfit._formula.syntax import Expression, Syntax
from xpfit._formula.variables import Learned
from xpfit._inputs.columns import Field

_KNOWN = re.compile(
    r"_\d+|[CI]|bs|c[crs]|poly|center|scale|standardize|lag|abs|log|log2|log10|exp|exp2"
    r"|Treatment|Sum|Helmert|Diff|Poly|contr\.(treatment|sum|helmert|diff|poly|SAS)"
    r"|np\.(log|log2|log10|log1p|exp|exp2|expm1|sqrt|cbrt|square|power|abs|sign|floor|ceil"
    r"|(arc)?(sin|cos|tan)h?|minimum|maximum|clip|where|pi|e)"
)
_ARITHMETIC = ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop
_STRUCTURE = ast.Expression, ast.Call, ast.keyword, ast.List, ast.Tuple, ast.Load
#: formulaic writes a call's text into code, between quotes.
_UNSAFE_IN_TEXT = re.compile(r"""["'`\\]""")


def _is_data(node: ast.AST) -> bool:
    if isinstance(node, (ast.Name, ast.Attribute)):
        return bool(_KNOWN.fullmatch(ast.unparse(node)))
    if isinstance(node, ast.Constant):
        is_text = isinstance(text := node.value, str) and text.isprintable()
        return (
            not _UNSAFE_IN_TEXT.search(str(text))
            if is_text
            else isinstance(text, int | float | None)
        )
    is_known = isinstance(node, _ARITHMETIC + _STRUCTURE)
    return is_known and all(map(_is_data, ast.iter_child_nodes(node)))


def _check(expression: Expression) -> Expression:
    if expression.source is not None and not _is_data(ast.parse(expression.source, mode="eval")):
        raise ValueError(
            f"{expression.text} in the formula is code, which a file cannot hold. Add it to the frame "
            "as a column, or use pickle."
        )
    return expression


def describe(formula: Formula) -> dict[str, Any]:
    """For JSON. Each expression is written once, and goes by its position."""
    syntax = formula.syntax
    at = {_check(one): position for position, one in enumerate(dict.fromkeys(syntax.expressions))}
    return {
        "text": syntax.text,
        "expressions": list(at),
        "targets": [at[one] for one in syntax.targets],
        "terms": [[at[one] for one in term] for term in syntax.terms],
        "absorbed": [[at[one] for one in term] for term in syntax.absorbed],
        "intercept": syntax.has_intercept,
        "products": [[(at[one], reduced) for one, reduced in own] for own in formula.products],
        "learned": [
            (at[one], own.field, _plain(own.state), own.is_flag)
            for one, own in formula.learned.items()
        ],
    }


def restore(described: dict[str, Any]) -> Formula:
    each = [
        _check(Expression(text, tuple(reads), source))
        for text, reads, source in described["expressions"]
    ]
    terms, absorbed = [
        tuple(tuple(each[at] for at in term) for term in described[part])
        for part in ("terms", "absorbed")
    ]
    targets = tuple(each[at] for at in described["targets"])
    syntax = Syntax(described["text"], targets, terms, absorbed, described["intercept"])
    products = tuple(
        tuple((each[at], reduced) for at, reduced in own) for own in described["products"]
    )
    learned = {
        each[at]: Learned(Field.from_json(field), _restored(state), is_flag)
        for at, field, state, is_flag in described["learned"]
    }
    return Formula(syntax, Scope({}, {}), products, learned)


def _plain(state: Any) -> Any:
    """JSON has neither arrays nor keys that are numbers."""
    if isinstance(state, dict):
        return {"items": [(key, _plain(value)) for key, value in state.items()]}
    return {"array": state.tolist()} if isinstance(state, np.ndarray) else state


def _restored(plain: Any) -> Any:
    if not isinstance(plain, dict):
        return plain
    if "array" in plain:
        return np.array(plain["array"], float)
    return {key: _restored(value) for key, value in plain["items"]}
