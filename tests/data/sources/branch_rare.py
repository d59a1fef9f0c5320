"""An inner module has a branch that usual values never take."""

from collections import OrderedDict

import torch
from torch import nn

EXAMPLE, AXES = {"x": torch.randn(2, 3, 8, 8)}, {0: "batch"}
EXPECTED = "head.gate", "if x.std()", "branch on the data"


class Gate(nn.Module):
    def forward(self, x):
        x = x - 0.1
        if x.std() > 3:
            return torch.tanh(x)
        return x * torch.sigmoid(x)


def load_model():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Flatten())
    head = nn.Sequential(OrderedDict(dense=nn.Linear(144, 8), gate=Gate(), last=nn.Linear(8, 3)))
    body[1].running_var += 0.5
    return nn.Sequential(OrderedDict(body=body, head=head)).eval()
