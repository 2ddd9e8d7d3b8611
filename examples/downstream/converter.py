"""A model converter, in a project of its own, that writes weights ready for tinyengine's kernel."""

import numpy as np

BLOCK_BYTES = {"Q4_0": 18, "Q8_0": 34}


def pack(weight):
    """Move block (o, b) from index o * blocks_per_row + b to index b * out + o."""
    blocks = np.frombuffer(weight.data, np.uint8).reshape(weight.shape[0], -1, BLOCK_BYTES[weight.format])
    return blocks.swapaxes(0, 1).tobytes()
