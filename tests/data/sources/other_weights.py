"""One layer was trained a little further after the export."""

import torch
from torch import nn

EXAMPLE, AXES = {"x": torch.randn(2, 5, 8)}, {0: "batch"}
EXPECTED = "key", "self.key(x)", "weights differ"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        queries = self.query(x)
        keys = self.key(x)
        return {"y": (queries @ keys.transpose(1, 2)).softmax(-1) @ self.value(x), "keys": None}


def exported():
    torch.manual_seed(0)
    return Net().eval()


def load_model():
    net = exported()
    net.key.weight.data[0] += 0.02
    return net
