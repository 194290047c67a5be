"""What a formula says, before any row is read."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from xpfit._extras import needs

#: Programs fit the same few formulas many times, and each takes formulaic some milliseconds.
_REMEMBERED = 256
#: Methods of a series that give False for a gap, and those that ask for gaps.
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "between", "isin"}
_COMPARISONS |= {"contains", "startswith", "endswith"}
_GAP_TESTS = {"isna", "notna", "isnull", "notnull", "isnan", "isfinite"}


class Expression(NamedTuple):
    """A column, or Python that computes one."""

    text: str
    #: The columns that it reads.
    reads: tuple[str, ...]
    #: With those columns as _0, _1, …, so that any name serves. None for a plain column.
    source: str | None = None


#: The expressions that a term multiplies.
Term = tuple[Expression, ...]
#: The same, each with whether it leaves out its reference level.
Product = tuple[tuple[Expression, bool], ...]


class Syntax(NamedTuple):
    text: str
    targets: tuple[Expression, ...]
    terms: tuple[Term, ...]
    absorbed: tuple[Term, ...]
    has_intercept: bool

    @property
    def inputs(self) -> list[Expression]:
        return list(dict.fromkeys(one for term in self.terms for one in term))

    @property
    def expressions(self) -> list[Expression]:
        return [*self.targets, *self.inputs, *(one for term in self.absorbed for one in term)]


@functools.lru_cache(_REMEMBERED)
def parse(text: str, columns: tuple[str, ...], reserved: tuple[str, ...]) -> Syntax:
    """A dot stands for the frame's `columns` that are neither `reserved`, nor targets, nor absorbed."""
    first = _parse(text, columns, columns)
    if "." not in text:
        return first
    taken = [*first.targets, *(one for term in first.absorbed for one in term)]
    others = set(reserved).union(*[one.reads for one in taken])
    return _parse(text, columns, [name for name in columns if name not in others])


def _parse(text: str, columns: Sequence[str], in_dot: Sequence[str]) -> Syntax:
    with needs("formulaic", "A formula"):
        from formulaic import Formula, SimpleFormula  # noqa: PLC0415
        from formulaic.errors import FormulaicError  # noqa: PLC0415

    try:
        parsed = Formula(text, _context={"__formulaic_variables_available__": in_dot})
    except (FormulaicError, SyntaxError) as error:
        reason = str(error).partition("\n")[0]  # the rest is in a terminal's colours
        raise ValueError(f"Cannot read the formula {text!r}: {reason}") from None
    left, right = getattr(parsed, "lhs", None), getattr(parsed, "rhs", ())
    parts = right if isinstance(right, tuple) else (right,)
    if not isinstance(left, SimpleFormula) or len(parts) > 2:
        raise ValueError(f'{text!r} is no formula of the form "y ~ a + b" or "y ~ a + b | firm".')
    targets, terms, *absorbed = [_terms(part, set(columns)) for part in (left, *parts)]
    if not targets or any(len(target) > 1 for target in targets):
        raise ValueError(f"In {text!r} the left side must be a target, or several joined by +.")
    has_intercept = any(term == "1" for term in parts[0])
    flat = tuple(target for (target,) in targets)
    return Syntax(text, flat, terms, absorbed[0] if absorbed else (), has_intercept)


def _terms(part: Any, columns: Collection[str]) -> tuple[Term, ...]:
    return tuple(
        tuple(_expression(factor, columns) for factor in term.factors)
        for term in part
        if term != "1"
    )


def _expression(factor: Any, columns: Collection[str]) -> Expression:
    if factor.eval_method.value == "lookup":
        return Expression(factor.expr, (factor.expr,))
    unquoted = re.sub("`([^`]*)`", lambda name: f"Q({name[1]!r})", factor.expr)
    numbering = _Numbering(columns)
    source = ast.unparse(numbering.visit(ast.parse(unquoted, mode="eval")))
    return Expression(factor.expr, tuple(numbering.reads), source)


class _Numbering(ast.NodeTransformer):
    """Puts numbered names for the columns, also for those that are quoted as Q("name")."""

    def __init__(self, columns: Collection[str]) -> None:
        self.columns = columns
        self.reads: dict[str, int] = {}

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return self._numbered(node.id) if node.id in self.columns else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
                return self._numbered(name)
            case ast.Call(ast.Name() as function):  # a function, though a column may have its name
                arguments = [[*map(self.visit, part)] for part in (node.args, node.keywords)]
                return ast.Call(function, *arguments)
        return self.generic_visit(node)

    def _numbered(self, name: str) -> ast.Name:
        return ast.Name(f"_{self.reads.setdefault(name, len(self.reads))}", ast.Load())


def names_in(expression: Expression) -> set[str]:
    """Those that it uses beside its columns."""
    nodes = ast.walk(ast.parse(expression.source or "0", mode="eval"))
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    return names - {f"_{at}" for at in range(len(expression.reads))}


def watching_comparisons(source: str, watcher: str) -> str:
    """With all that it compares passed through `watcher`, unless it looks for gaps itself."""

    def watched(node: ast.expr) -> ast.expr:
        return ast.Call(ast.Name(watcher, ast.Load()), [node], [])

    nodes = list(ast.walk(tree := ast.parse(source, mode="eval")))
    if any(isinstance(node, ast.Attribute) and node.attr in _GAP_TESTS for node in nodes):
        return source
    for node in nodes:
        match node:
            case ast.Compare():
                node.left, *node.comparators = map(watched, [node.left, *node.comparators])
            case ast.Attribute(ast.Attribute(attr="str") as owner, method) if (
                method in _COMPARISONS
            ):
                owner.value = watched(owner.value)
            case ast.Attribute(owner, method) if method in _COMPARISONS:
                node.value = watched(owner)
    return ast.unparse(tree)


@functools.lru_cache(_REMEMBERED)
def full_rank_products(
    terms: tuple[Term, ...], factors: frozenset[Expression], has_constant: bool
) -> tuple[Product, ...]:
    """Products that span the terms, with no direction twice. formulaic finds them on a tiny table."""
    import pandas  # noqa: PLC0415
    from formulaic import Formula  # noqa: PLC0415

    name_of = {one: f"v{at}" for at, one in enumerate({one for term in terms for one in term})}
    named = {name: one for one, name in name_of.items()}
    two_rows = {
        name: pandas.Categorical([0, 1]) if named[name] in factors else [0, 1] for name in named
    }
    written = ["1"] * has_constant + [":".join(name_of[one] for one in term) for term in terms]
    structure = Formula(written).get_model_matrix(pandas.DataFrame(two_rows)).model_spec.structure
    return tuple(
        tuple((named[one.factor.expr], one.reduced) for one in product.factors)
        for term in structure
        for product in term.scoped_terms
        if product.factors
    )
