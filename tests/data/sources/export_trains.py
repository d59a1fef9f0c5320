"""The export has kept its dropout."""

import torch
from torch import nn

EXAMPLE, TRAINING = {"x": torch.randn(6, 8)}, True
EXPECTED = "2", "", "exported in training mode"


def load_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 12), nn.ReLU(), nn.Dropout(0.5), nn.Linear(12, 3)).eval()
