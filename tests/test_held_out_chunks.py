"""Cross-validation, scores and costs of chunks, data loaders and Dask, in one read."""

import numpy as np
import pandas as pd
import pytest
import torch

import xpfit
from tests import oracles, reference
from tests.libraries import host
from tests.test_streams import WEIGHTS, chunks

pytestmark = pytest.mark.filterwarnings("ignore:The best penalty")

CUTS = [0, 7, 8, 20, 20, 31, 44, 45, 60]
L2 = [3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.001]


def fold_errors(X, y, weights, labels, grid, **options):
    """By a plain fit for each fold and point."""
    (kind, values), errors = *grid.items(), []
    for fold in np.unique(labels):
        train, test = labels != fold, labels == fold
        for value in values:
            options |= {kind[:2]: value, "sample_weight": weights[train]}
            misses = reference.fit(X[train], y[train], **options).predict(X[test]) - y[test]
            errors.append(np.average(misses**2, 0, weights[test]).mean())
    return np.reshape(errors, (-1, len(values)))


def labels_of(cuts, folds):
    return np.repeat(np.arange(len(cuts) - 1) % folds, np.diff(cuts))


@pytest.mark.parametrize(
    ("columns", "grid", "options"),
    [
        (4, {"l2_grid": L2}, {}),
        (4, {"l1_grid": [0.5, 0.1]}, {"standardize": True}),
        (4, {"l2_grid": L2[:2]}, {"fit_intercept": False, "features": xpfit.Polynomial(2, 0)}),
        (70, {"l2_grid": L2}, {}),
    ],
    ids=["ridge", "lasso", "terms", "wide"],
)
def test_chunk_i_goes_to_fold_i_modulo_the_count(lib, columns, grid, options):
    if lib.name == "jax" and (options or columns > 4):
        pytest.skip("each chunk's shape is compiled")
    X, y = lib.stored(*oracles.table(columns=columns))
    source = iter(chunks(X, y, WEIGHTS, cuts=CUTS, convert=lib))
    search = xpfit.cross_validate(source, folds=3, **grid, **options)
    expected = fold_errors(X, y, WEIGHTS, labels_of(CUTS, 3), grid, **options)
    lib.assert_close(search.fold_errors, expected, 1e-8, 1e-3)
    ((kind, values),) = grid.items()
    options = options | {kind[:2]: values[expected.mean(axis=0).argmin()]}
    best = reference.fit(X, y, sample_weight=WEIGHTS, **options)
    lib.assert_close(search.best.coef, best.coef, 1e-9, 1e-3)
    assert int(search.best.nobs) == 48


class Counted(torch.utils.data.TensorDataset):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


def test_a_data_loader_is_read_once():
    X, y = oracles.table(500, targets=3)
    rows = Counted(torch.tensor(X), torch.tensor(y))
    loader = torch.utils.data.DataLoader(rows, batch_size=16)
    search = xpfit.cross_validate(loader, l2_grid="auto", folds=11, per_target=True)
    in_memory = xpfit.cross_validate(
        X, y, l2_grid="auto", folds=np.arange(500) // 16 % 11, per_target=True
    )
    np.testing.assert_allclose(search.errors, in_memory.errors, rtol=1e-8)
    np.testing.assert_allclose(search.best.coef, in_memory.best.coef, rtol=1e-9)
    assert rows.reads == 500
    misses = X @ host(search.best.coef) + host(search.best.intercept) - y
    assert search.best.score(loader) == pytest.approx(1 - ((misses**2).mean(0) / y.var(0)).mean())
    assert rows.reads == 1000


def test_dask_blocks_are_read_once():
    da = pytest.importorskip("dask.array")
    (X, y), reads = oracles.table(200), []
    joint = da.from_array(np.c_[X, y], (10, 5))
    joint = joint.map_blocks(lambda block: reads.append(1) or block, meta=np.empty((0, 0)))
    search = xpfit.cross_validate(joint[:, :4], joint[:, 4], l2_grid=L2, folds=2)
    expected = fold_errors(X, y, np.ones(200), np.arange(200) // 10 % 2, {"l2_grid": L2})
    np.testing.assert_allclose(search.fold_errors, expected, rtol=1e-8)
    cost = oracles.cost(X, y, search.best.coef, search.best.intercept, l2=L2[search.best_index])
    assert search.best.cost(joint[:, :4], joint[:, 4]) == pytest.approx(cost, rel=1e-12)
    assert len(reads) == 40


def test_a_level_that_only_one_fold_has():
    X, y = oracles.table(columns=1)
    frame = pd.DataFrame({"x": X[:, 0], "kind": ["b", "c"] * 27 + ["a"] * 6})
    search = xpfit.cross_validate(chunks(frame, y, cuts=CUTS), l2_grid=L2, folds=3)
    design = np.c_[X, frame.kind == "b", frame.kind == "c"]
    expected = fold_errors(design, y, np.ones(60), labels_of(CUTS, 3), {"l2_grid": L2})
    np.testing.assert_allclose(search.fold_errors, expected, rtol=1e-8)


def test_score_and_cost(lib):
    X, y = lib.stored(*oracles.table(targets=2))
    y[:30, 0] *= 2.0**-9  # the chunks differ in their scale
    fits = xpfit.path(lib(X), lib(y), l2_grid=[1.0, 0.1]).fits
    cuts = [0, 0, 1, 30, 60]
    costs, scores = [], []
    for l2, coef, intercept in zip([1.0, 0.1], host(fits.coef), host(fits.intercept), strict=True):
        costs.append(oracles.cost(X, y, coef, intercept, WEIGHTS, l2))
        squares = np.average((X @ coef + intercept - y) ** 2, 0, WEIGHTS)
        scores.append(np.mean(1 - squares / np.diag(np.cov(y.T, aweights=WEIGHTS, bias=True))))
    lib.assert_close(fits.cost(iter(chunks(X, y, WEIGHTS, cuts=cuts, convert=lib))), costs)
    lib.assert_close(fits.score(iter(chunks(X, y, WEIGHTS, cuts=cuts, convert=lib))), scores)


@pytest.mark.parametrize(("scale", "offset"), [(1e200, 0), (1e-200, 0), (1, 1e12)])
def test_the_score_of_targets_of_any_size(scale, offset):
    X, y = oracles.table()
    y[:3] = 0
    y = y + offset
    fit = xpfit.fit(X, y * scale)
    coef, intercept = oracles.shortest(X, y - offset)
    expected = 1 - np.mean((X @ coef + intercept - (y - offset)) ** 2) / (y - offset).var()
    assert fit.score(chunks(X, y * scale)) == pytest.approx(expected, rel=1e-4 if offset else 1e-12)


def test_a_score_of_chunks_has_derivatives():
    X, y = [torch.tensor(one, requires_grad=True) for one in oracles.table(12, 2)]
    fit = xpfit.fit(*[one.detach() for one in (X, y)], l2=0.5)
    assert torch.autograd.gradcheck(
        lambda X, y: fit.score(chunks(X, y, cuts=[0, 1, 5, 12])), (X, y)
    )


def test_refusals():
    X, y = oracles.table()
    fit, spoiled = xpfit.fit(X, y), np.where(np.arange(60)[:, None] == 33, np.nan, X)

    def validate(source, **options):
        return xpfit.cross_validate(source, l2_grid=L2, **options)

    for call, words in [
        (lambda: validate(chunks(X, y, cuts=[0, 30, 60])), "Only 2 of the 5 folds"),
        (lambda: validate(chunks(X, y), folds="loo"), "folds must be a count"),
        (lambda: validate(chunks(X, y), folds=1), "at least 2"),
        (lambda: validate(xpfit.moments(X, y)), "not moments"),
        (lambda: validate(chunks(spoiled, y, cuts=CUTS)), "chunk 5: X has a missing .* row 2"),
        (lambda: validate([(X, y), (X[:, :2], y)], folds=2), "chunk 1: The columns differ"),
        (lambda: fit.score(chunks(spoiled, y, cuts=CUTS)), "chunk 5: X has a missing .* row 2"),
        (lambda: fit.cost([(X, y), (X[:, :2], y)]), "chunk 1: X has 2 columns"),
        (lambda: fit.cost(chunks(X, y), sample_weight=WEIGHTS), "third item"),
        (lambda: fit.score(iter([])), "no rows"),
        (lambda: fit.score(X), "y is None"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            call()
    assert fit.score(chunks(spoiled, y), missing="drop") == pytest.approx(
        fit.score(np.delete(X, 33, 0), np.delete(y, 33))
    )


def test_weights_whose_sum_overflows():
    rows, y = oracles.table(400)
    chunks = [(rows, y, np.full(400, 3e305))] * 2
    for call in (xpfit.fit, xpfit.fit(rows, y).score):
        with pytest.raises(ValueError, match="weights of the chunks add up"):
            call(chunks)


def test_predict_says_what_to_do_with_chunks():
    fit = xpfit.fit([0.0, 1.0], [1.0, 3.0])
    with pytest.raises(TypeError, match=r"one by one\. Join them, or make a call for each"):
        fit.predict(np.ones(3) for _ in range(2))
    np.testing.assert_allclose(fit.predict(range(3)), [1, 3, 5])
