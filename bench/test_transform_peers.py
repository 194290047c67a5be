"""Many small fits at once, and derivatives, beside what the frameworks offer."""

import numpy as np
import pytest

import xpfit
from bench import problems
from bench.conftest import peer
from bench.places import host

pytestmark = pytest.mark.places(backends="torch jax")


@pytest.mark.headline({"lstsq": 2})
@pytest.mark.parametrize("contender", ["xpfit", "lstsq"])
def test_many_small_fits(race, scaled, place, contender):
    rng, count = np.random.default_rng(0), scaled(100_000 if place.device == "gpu" else 10_000)
    X, coef = rng.normal(1, 1, (count, 100, 8)), rng.normal(size=(count, 8))
    y = np.einsum("bnd,bd->bn", X, coef) + 0.1 * rng.normal(size=X.shape[:2])
    X, design, y = place.put(X, np.concatenate([X, np.ones_like(X[..., :1])], axis=-1), y)
    if contender == "xpfit":

        def run():
            return xpfit.fit(X, y).coef

    elif place.backend == "torch":

        def run():
            return (
                peer("torch").linalg.lstsq(design, y[..., None], driver="gels").solution[:, :8, 0]
            )

    else:
        jax = peer("jax")
        lstsq = jax.jit(jax.vmap(lambda X, y: jax.numpy.linalg.lstsq(X, y)[0][:8]))

        def run():
            return lstsq(design, y)

    def check(found):
        assert np.abs(host(found) - coef).max() < 0.1

    race("many small fits", f"{len(coef):,} of 100×8", contender, run, check)


@pytest.mark.parametrize(
    "contender", ["xpfit", "lstsq", "QR", pytest.param("lineax", marks=pytest.mark.full)]
)
def test_ridge_gradient(race, scaled, place, contender):
    """The sum of the squared coefficients, and its gradient in X, y and l2."""
    if (contender, place.backend) == ("lineax", "torch"):
        pytest.skip("lineax runs on JAX only")
    problem = problems.ordinary(scaled(100_000, large=True, least=300), 100, place.dtype)
    if (contender, place.backend) == ("lstsq", "torch") and len(problem.y) > 5000:
        pytest.skip("the derivative of torch.linalg.lstsq builds an n × n matrix, so QR stands in")
    X, y, l2, identity = place.put(problem.X, problem.y, 0.1, np.eye(100))
    xp = peer("torch" if place.backend == "torch" else "jax.numpy")

    def loss(X, y, l2):
        if contender == "xpfit":
            return (xpfit.fit(X, y, l2=l2).coef ** 2).sum()
        A = xp.concatenate([X - X.mean(0), (l2 * len(y)) ** 0.5 * identity])
        b = xp.concatenate([y - y.mean(), 0 * identity[0]])
        if contender == "lineax":
            lineax = peer("lineax")
            coef = lineax.linear_solve(lineax.MatrixLinearOperator(A), b, lineax.QR()).value
        elif contender == "QR":
            q, r = xp.linalg.qr(A)
            coef = xp.linalg.solve(r, b @ q)
        else:
            coef = xp.linalg.lstsq(
                A, b[:, None], **{"driver": "gels"} if place.backend == "torch" else {}
            )[0]
        return (coef**2).sum()

    if place.backend == "torch":
        arrays = [array.clone().requires_grad_() for array in (X, y, l2)]

        def run():
            return xp.autograd.grad(loss(*arrays), arrays)

    else:
        both = peer("jax").jit(peer("jax").value_and_grad(loss, (0, 1, 2)))

        def run():
            return both(X, y, l2)[1]

    def check(gradients):
        hessian = np.cov(problem.X.T, bias=True) + 0.1 * np.eye(100)
        coef = np.linalg.solve(
            hessian, (problem.y - problem.y.mean(dtype=float)) @ problem.X / len(y)
        )
        assert host(gradients[2]) == pytest.approx(
            -2 * coef @ np.linalg.solve(hessian, coef), rel=1e-2
        )

    race("value and gradient of ridge", "{:,}×{:,}".format(*X.shape), contender, run, check)
