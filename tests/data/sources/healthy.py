"""Two inputs, nested outputs, a folded normalisation, and nothing that tracing can lose."""

import torch
from torch import nn

EXAMPLE, AXES = {"a": torch.randn(2, 3, 8, 8), "b": torch.randn(2, 4)}, {0: "batch"}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.Dropout())

    def forward(self, picture, shift, scale=2.0):
        pooled = self.body(picture).mean((2, 3))
        return pooled * scale, {"sum": pooled + shift, "more": [(pooled - shift).softmax(-1)]}


def load_model():
    torch.manual_seed(0)
    return Net().eval()
