"""load_model() has left out eval(). The exporter calls it by itself."""

import torch
from torch import nn

EXAMPLE = {"x": torch.randn(6, 8)}
EXPECTED = "1", "", "source is in training mode"


def load_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 3))
