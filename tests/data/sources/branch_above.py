"""Traced on small values, so that large ones are no longer scaled down."""

import torch
from torch import nn

EXAMPLE = {"x": torch.rand(2, 16)}
EXPECTED = "Net", "if peak", "branch"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(16, 4)

    def forward(self, x):
        peak = x.abs().max()
        if peak > 1:
            x = x / peak
        return self.dense(x)


def load_model():
    torch.manual_seed(0)
    return Net().eval()
