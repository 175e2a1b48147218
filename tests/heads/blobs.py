"""Synthetic classification data for the tests of heads."""

import torch
from torch.nn import functional as F


def generate_blobs(class_sizes, feature_count=8, separation=4.0):
    """Return features and labels of unit-variance Gaussian classes. Class k is shifted along feature k."""
    labels = torch.arange(len(class_sizes)).repeat_interleave(torch.tensor(class_sizes))
    features = torch.randn(len(labels), feature_count) + separation * F.one_hot(labels, feature_count)
    return features, labels
