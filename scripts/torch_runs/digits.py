"""A small task, and a CNN for it."""

import torch
from torch import nn


def digits():
    """scikit-learn's digits: the first 1,437 to train on, and the other 360."""
    from sklearn.datasets import load_digits

    data = load_digits()
    x = torch.tensor(data.images, dtype=torch.float32).unsqueeze(1) / 16
    y = torch.tensor(data.target)
    return (x[:1437], y[:1437]), (x[1437:], y[1437:])


def make_cnn():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()

    layers = *block(1, 16), *block(16, 32), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(512, 10)
    return nn.Sequential(*layers)


@torch.no_grad()
def percent_right(model, x, y):
    return 100 * (model.eval()(x).argmax(dim=1) == y).float().mean().item()
