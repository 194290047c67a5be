"""A linear hypothesis R·params = q, from equations among names or from its matrices."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from xpfit._backend import backend_of
from xpfit._inputs.columns import Schema
from xpfit._types import HostArray

#: In an error.
_NAMES_SHOWN = 20


class Restrictions(NamedTuple):
    #: R, (m, parameters), and q, (m, 1).
    matrix: HostArray
    values: HostArray

    def independent(self) -> Restrictions:
        """Without those that follow from the others."""
        from scipy.linalg import qr  # noqa: PLC0415 (slow to import)

        matrix, whole = _balanced(self.matrix), _balanced(np.hstack(self))
        rank = np.linalg.matrix_rank(matrix)
        if np.linalg.matrix_rank(whole) > rank:
            raise ValueError("The hypothesis contradicts itself: no parameters meet all of it.")
        if not rank:
            raise ValueError("The hypothesis says nothing of any parameter.")
        chosen = np.sort(qr(matrix.T, mode="r", pivoting=True)[1][:rank])
        return Restrictions(self.matrix[chosen], self.values[chosen])

    def eliminated(self, sizes: HostArray) -> Restrictions:
        """The same hypothesis, after Gaussian elimination with complete pivoting.

        A parameter with a huge error, by its `sizes`, would make all equations that hold it parallel.
        Afterwards it is in only one.
        """
        rows = np.hstack(self)
        sizes = np.where(sizes > 0, sizes, sizes[sizes > 0].min(initial=1.0))
        for done in range(len(rows) - 1):
            rest = rows[done:]
            row, column = np.divmod((np.abs(rest[:, :-1]) * sizes).argmax(), len(sizes))
            rest[[0, row]] = rest[[row, 0]]
            others = np.flatnonzero(rest[1:, column]) + 1
            rest[others] -= np.outer(rest[others, column] / rest[0, column], rest[0])
            rest[others, column] = 0
        return Restrictions(rows[:, :-1], rows[:, -1:])


def _balanced(matrix: HostArray) -> HostArray:
    """So that neither a parameter's units nor an equation's has a say in its rank."""
    for axis in (0, 1):
        largest = np.abs(matrix).max(axis, keepdims=True)
        matrix = matrix / np.where(largest > 0, largest, 1.0)
    return matrix


def with_factors_spelled_out(hypothesis: Any, schema: Schema) -> Any:
    """A text that is just a factor's name says that none of its levels has an effect."""
    levels = {field.name: field.labels for field in schema if field.levels}
    if not any(text in levels for text in _texts(hypothesis)):
        return hypothesis
    return [label for text in _texts(hypothesis) for label in levels.get(text, [text])]


def read_restrictions(
    hypothesis: Any, q: Any, names: Sequence[str], zeros: Iterable[str]
) -> Restrictions:
    """`zeros` are names that stand for zero: those of the reference levels."""
    if texts := _texts(hypothesis):
        if q is not None:
            raise TypeError('q goes with a matrix. In text, write its values: "a = 1, b = 2".')
        reader = _Reader(names, zeros)
        rows = np.array([row for text in texts for row in reader.equations(text)])
        matrix, values = rows[:, :-1], -rows[:, -1:]
    else:
        matrix = np.atleast_2d(_matrix(hypothesis, names))
        if matrix.ndim > 2 or matrix.shape[1] != len(names) or not len(matrix):
            raise ValueError(
                f"R has shape {matrix.shape}, but needs a column for each of the {len(names)} names."
            )
        values = _on_host(0.0 if q is None else q).reshape(-1, 1)
        if len(values) not in (1, len(matrix)):
            raise ValueError(f"q has {len(values)} values, but R has {len(matrix)} rows.")
        values = np.broadcast_to(values, (len(matrix), 1))
    if not (np.isfinite(matrix).all() and np.isfinite(values).all()):
        raise ValueError("The hypothesis holds a number that is not finite.")
    return Restrictions(matrix, values)


def _texts(hypothesis: Any) -> list[str]:
    """Empty unless it is one text or several."""
    if isinstance(hypothesis, str):
        return [hypothesis]
    is_listed = isinstance(hypothesis, (list, tuple)) or getattr(hypothesis, "ndim", 0) == 1
    return list(hypothesis) if is_listed and all(isinstance(one, str) for one in hypothesis) else []


def _matrix(hypothesis: Any, names: Sequence[str]) -> HostArray:
    """With a column for each name, if it has labels."""
    labels = list(getattr(hypothesis, "columns", getattr(hypothesis, "keys", tuple)()))
    try:
        if all(label == at for at, label in enumerate(labels)):
            return _on_host(hypothesis)
        columns = {str(label): _on_host(hypothesis[label]) for label in labels}
    except (TypeError, ValueError):
        raise TypeError(
            "The hypothesis must be text or a matrix R. A right side goes apart: test(R, q)."
        ) from None
    if unknown := [label for label in columns if names.count(label) != 1]:
        raise ValueError(f"R has the labels {unknown}, which do not each name one parameter.")
    return np.stack(np.broadcast_arrays(*[columns.get(name, 0.0) for name in names]), axis=-1)


def _on_host(value: Any) -> HostArray:
    return np.asarray(backend_of(value).to_host(value), float)


class _Reader:
    """Names become identifiers, and Python reads the arithmetic.

    An expression is a vector: the factor of each parameter, and then a constant.
    """

    def __init__(self, names: Sequence[str], zeros: Iterable[str]) -> None:
        self.names = names
        self.positions: dict[str, int | None] = dict.fromkeys(zeros)
        self.positions |= {name: at for at, name in enumerate(names)}
        # The longest wins, so that "a*b" is not taken for a product. A number needs backticks.
        bare = [name for name in self.positions if name and not re.fullmatch(r"[\d.]+", name)]
        known = "|".join(map(re.escape, sorted(bare, key=len, reverse=True))) or "(?!)"
        self.pattern = re.compile(rf"`([^`]*)`|(?<![\w.])({known})(?![\w.\[])")

    def equations(self, text: str) -> list[HostArray]:
        """Each is zero under the hypothesis."""
        self.text = text
        self.found: list[str] = []
        source = self.pattern.sub(self._identifier, text)
        try:
            tree: Any = ast.parse(f"[{re.sub('==?', '==', source)}]", mode="eval").body
        except (SyntaxError, ValueError):
            tree = None
        if not isinstance(tree, ast.List) or not tree.elts:
            raise self._unreadable()
        rows = []
        for node in tree.elts:
            if isinstance(node, ast.Compare) and all(isinstance(one, ast.Eq) for one in node.ops):
                sides = map(self._vector, [node.left, *node.comparators])
                rows += [left - right for left, right in itertools.pairwise(sides)]
            else:
                rows.append(self._vector(node))
        return rows

    def _identifier(self, match: re.Match[str]) -> str:
        name = match[2] or match[1]
        if name not in self.positions:
            raise self._unreadable()
        if self.names.count(name) > 1:
            raise ValueError(f"Several parameters are named {name!r}. Pass a matrix.")
        self.found.append(name)
        return f"_xpfit_{len(self.found) - 1}"

    def _vector(self, node: ast.expr) -> HostArray:
        vector = np.zeros(len(self.names) + 1)
        match node:
            case ast.Constant(int(number) | float(number)):
                vector[-1] = number
                return vector
            case ast.Name(name) if name.startswith("_xpfit_"):
                if (at := self.positions[self.found[int(name.rpartition("_")[2])]]) is not None:
                    vector[at] = 1
                return vector
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                return self._vector(operand) * (-1 if isinstance(sign, ast.USub) else 1)
            case ast.BinOp(left, operator, right):
                return self._combined(self._vector(left), operator, self._vector(right))
        raise self._unreadable()

    def _combined(self, left: HostArray, operator: ast.operator, right: HostArray) -> HostArray:
        match operator:
            case ast.Add():
                return left + right
            case ast.Sub():
                return left - right
            case ast.Mult() if not left[:-1].any():
                return left[-1] * right
            case ast.Mult() if not right[:-1].any():
                return left * right[-1]
            case ast.Div() if not right[:-1].any() and right[-1]:
                return left / right[-1]
        raise self._unreadable()

    def _unreadable(self) -> ValueError:
        names = ", ".join(self.names[:_NAMES_SHOWN]) + ", …" * (len(self.names) > _NAMES_SHOWN)
        return ValueError(
            f"Cannot read the hypothesis {self.text!r}. It must be linear equations, such as "
            f'"a = b, 2*c + d = 1", in the names of the parameters: {names}.'
        )
