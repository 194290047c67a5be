"""Batch descent and SGD approach the ridge solution (XᵀX + λI)⁻¹Xᵀy of seven points."""

from pathlib import Path

import numpy as np

import xpfit

x = np.array([-1, -2, 0, 0.5, 1.2, 0.9, -0.3])
y = np.array([1.2, 0.3, 3, 2.65, 3.1, 2.75, 1.5])
penalty = 0.001

design = np.column_stack([np.ones_like(x), x])
closed_form = np.linalg.solve(design.T @ design + np.diag([0, penalty]), design.T @ y)
print(f"closed form  intercept {closed_form[0]:.4f}  slope {closed_form[1]:.4f}")

solvers = {
    "batch": xpfit.BatchGD(learning_rate=0.01, epochs=2000, precondition=False),
    "sgd": xpfit.SGD(learning_rate=0.01, epochs=2000, precondition=False),
}
ax = xpfit.plot.data(x, y, xlabel="x")
for name, solver in solvers.items():
    # J averages over the rows, so the textbook's λ is divided by their number.
    fit = xpfit.fit(x, y, solver=solver, l2=penalty / len(x), init=([1.0], 1.0))
    print(f"{name:11}  intercept {fit.intercept:.4f}  slope {fit.coef[0]:.4f}")
    np.testing.assert_allclose([fit.intercept, fit.coef[0]], closed_form, atol=0.01)
    xpfit.plot.line(fit, x, label=name, xlabel="x", ax=ax)

Path("output").mkdir(exist_ok=True)
ax.figure.savefig("output/ridge_by_descent.png")
