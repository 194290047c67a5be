"""A linear probe on a network's activations, which are never held: from a loader to an nn.Linear."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import xpfit

device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
torch.manual_seed(0)

# A frozen network, and three properties of its inputs that it shows well, poorly and barely.
backbone = nn.Sequential(nn.Linear(32, 256), nn.GELU()).to(device, torch.bfloat16)
inputs = torch.randn(4000, 32)
properties = inputs[:, :3] + torch.randn(4000, 3) * torch.tensor([0.1, 1.0, 4.0])
train = DataLoader(TensorDataset(inputs[:3000], properties[:3000]), batch_size=200, shuffle=True)
test = DataLoader(TensorDataset(inputs[3000:], properties[3000:]), batch_size=200)


@torch.no_grad()
def activations(loader):
    for batch, targets in loader:
        yield backbone(batch.to(device, torch.bfloat16)), targets.to(device)


# One forward pass. Batch i goes to fold i % 5, and each fold keeps only its moments.
search = xpfit.cross_validate(activations(train), l2_grid="auto", folds=5, per_target=True)
probe = search.best
print("l2 for each target:", search.l2[search.best_index])
print(f"held-out R²: {probe.score(activations(test)):.2f}")

head = nn.Linear(256, 3, device=device)
head.load_state_dict({"weight": probe.coef.T, "bias": probe.intercept})

features, _ = next(activations(test))
torch.testing.assert_close(head(features.float()), probe.predict(features), rtol=1e-4, atol=1e-4)
assert search.l2[search.best_index[0]] < search.l2[search.best_index[2]]
