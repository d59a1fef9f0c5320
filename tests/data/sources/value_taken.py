"""The example's largest value has become a constant."""

import torch
from torch import nn

EXAMPLE = {"x": torch.randn(2, 8) + 3}
EXPECTED = "1", ".item()", "takes a value out"


class Scale(nn.Module):
    def forward(self, x):
        x = x.abs()
        return x / (x.max().item() + 1)


def load_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), Scale(), nn.Linear(8, 2)).eval()
