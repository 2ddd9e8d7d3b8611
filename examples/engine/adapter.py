"""The engine's entry points, with the signatures that the kit calls."""

import tinyengine


def prepack(weight):
    return tinyengine.prepack(weight.data, weight.format, weight.shape)


def matmul(weight, x):
    return tinyengine.matmul(weight.data, weight.format, weight.shape, x)
