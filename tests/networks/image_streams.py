"""Small synthetic images and a CNN for them, for the tests of the image recipe and of the shared network."""

import numpy as np
from torch import nn

CLASS_COUNT, SIDE = 6, 8


def create_cnn(class_count=CLASS_COUNT):
    layers = nn.Conv2d(3, 32, 2, stride=2), nn.BatchNorm2d(32), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, class_count))


def create_images(classes, seed=0, noise=40):
    """Return uint8 images whose class is their colour, so that flips and shifts keep it."""
    colours = 128 + 30 * np.concatenate([np.eye(3), -np.eye(3)])[classes, :, None, None]
    pixels = colours + np.random.default_rng([seed, 1]).normal(0, noise, (len(classes), 3, SIDE, SIDE))
    return pixels.clip(0, 255).astype(np.uint8)


def create_stream(row_count, seed=0):
    classes = np.random.default_rng(seed).integers(CLASS_COUNT, size=row_count)
    return create_images(classes, seed), classes
