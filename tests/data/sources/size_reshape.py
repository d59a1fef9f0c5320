"""The batch is declared dynamic, and a Reshape has the example's."""

import torch
from torch import nn

EXAMPLE, AXES = {"x": torch.randn(1, 4, 6)}, {0: "batch"}
EXPECTED = "1", "len(x)", "example's size"


class Flat(nn.Module):
    def forward(self, x):
        x = x.relu()
        return x.reshape(len(x), 24)


def load_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 6), Flat(), nn.Linear(24, 2)).eval()
