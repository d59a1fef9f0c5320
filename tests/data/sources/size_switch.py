"""Long inputs are scaled, and the example was short."""

import torch
from torch import nn

EXAMPLE, AXES = {"x": torch.randn(2, 20, 8)}, {0: "batch", 1: "sequence"}
EXPECTED = "0", "if x.shape[1]", "branch on a size"


class Positions(nn.Module):
    def forward(self, x):
        places = torch.arange(x.shape[1], dtype=x.dtype)
        if x.shape[1] > 512:
            places = places / 4
        return x + places.sin()[:, None]


def load_model():
    torch.manual_seed(0)
    return nn.Sequential(Positions(), nn.Linear(8, 2)).eval()
