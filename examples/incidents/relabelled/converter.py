"""The downstream converter, which trusts the engine's documentation and leaves the blocks in file order."""


def pack(weight):
    return bytes(weight.data)
