"""A mean is divided by the example's length. The graph runs at any other, and is wrong."""

import torch
from torch import nn

EXAMPLE, AXES = {"x": torch.randn(2, 128, 8)}, {0: "batch", 1: "sequence"}
EXPECTED = "1", "int(x.shape", "example's size"


class Pool(nn.Module):
    def forward(self, x):
        count = int(x.shape[1])
        return x.sum(1) / count


def load_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), Pool(), nn.Linear(8, 2)).eval()
