"""Awkward models, as users write them."""

import torch
import torch.nn.functional as F
from torch import nn


class Wrapped(nn.Module):
    """`after(model(before(x)))`."""

    def __init__(self, model, before=lambda x: x, after=lambda z: z):
        super().__init__()
        self.model, self.before, self.after = model, before, after

    def forward(self, x):
        return self.after(self.model(self.before(x)))


class Functional(nn.Module):
    """The `cnn` fixture's weights in the style of the PyTorch tutorials."""

    def __init__(self, cnn):
        super().__init__()
        self.conv1, self.conv2, self.fc1, self.fc2 = cnn[0], cnn[3], cnn[7], cnn[9]

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv1(x), inplace=True), 2)
        x = F.relu(torch.max_pool2d(self.conv2(x), 2))
        return F.log_softmax(self.fc2(F.relu(self.fc1(x.view(-1, 256)))), dim=1)


def linear(features, classes, dtype=torch.float64):
    model = nn.Linear(features, classes, dtype=dtype)
    nn.init.normal_(model.weight)
    return model.requires_grad_(False)


def predict(model, x):
    with torch.no_grad():
        out = model(x)
    return out.argmax(1) if out.dim() == 2 and out.shape[1] > 1 else (out.reshape(-1) > 0).long()


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.bn1, self.bn2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x
        return self.relu(out)


class ResNet(nn.Module):
    """In the style of torchvision's."""

    def __init__(self):
        super().__init__()
        self.stem, self.block, self.fc = nn.Conv2d(1, 8, 4, 4), Block(8), nn.Linear(392, 10)

    def forward(self, x):
        x = self.block(F.relu(self.stem((x - 0.13) / 0.31)))
        return self.fc(x.view(x.size(0), -1))
