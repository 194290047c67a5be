"""Learn one ridge penalty per feature by gradient descent through the fit."""

import jax
import jax.numpy as jnp

import xpfit

keys = jax.random.split(jax.random.key(0))
X = jax.random.normal(keys[0], (400, 20))
y = X[:, :3].sum(axis=1) + jax.random.normal(keys[1], (400,))  # three features matter


@jax.jit
@jax.value_and_grad
def held_out_error(log_l2):
    fit = xpfit.fit(X[:40], y[:40], l2=jnp.exp(log_l2))
    return jnp.mean((fit.predict(X[40:]) - y[40:]) ** 2)


log_l2 = jnp.full(20, -2.0)
first, _ = held_out_error(log_l2)
for _ in range(300):
    error, gradient = held_out_error(log_l2)
    log_l2 -= 5 * gradient

useful, idle = (jnp.exp(jnp.median(part)) for part in (log_l2[:3], log_l2[3:]))
print(f"held-out error {first:.2f} -> {error:.2f}")
print(f"median l2: {useful:.2g} for the features that matter, {idle:.2g} for the others")
assert error < first
assert useful < idle
