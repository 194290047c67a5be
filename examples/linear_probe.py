"""A linear probe on bfloat16 embeddings, with a ridge penalty chosen for each target."""

import torch

import xpfit

device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
generator = torch.Generator().manual_seed(0)

# Made-up embeddings, and three properties that they predict well, poorly and barely.
embeddings = torch.randn(3000, 256, generator=generator)
signal = embeddings @ torch.randn(256, 3, generator=generator) / 16
properties = signal + torch.randn(3000, 3, generator=generator) * torch.tensor([0.1, 1.0, 4.0])
X, y = embeddings.to(device, torch.bfloat16), properties.to(device)

# X stays in bfloat16: each block is widened as it is read.
search = xpfit.cross_validate(X[:2000], y[:2000], l2_grid="auto", folds="loo", per_target=True)
errors = (search.best.predict(X[2000:]) - y[2000:]).square().mean(dim=0)
for target, point in enumerate(search.best_index):
    explained = 1 - errors[target] / y[2000:, target].var()
    print(f"target {target}: l2 = {search.l2[point]:.2g}, held-out R² = {explained:.2f}")
assert search.l2[search.best_index[0]] < search.l2[search.best_index[2]]
