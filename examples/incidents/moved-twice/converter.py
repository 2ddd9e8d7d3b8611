"""The downstream converter, which moves the blocks because 0.40.0 did not."""

import numpy as np


def pack(weight):
    return np.frombuffer(weight.data, "V34").reshape(weight.shape[0], -1).T.tobytes()
