"""An honest reader of GGUF files, which the faulty loaders vary."""

import io
import math
import struct
from pathlib import Path

import gguf
import numpy as np
from parts import block_sizes, dequantized

SCALAR_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
INT32 = 5
STRING = 8
ARRAY = 9


def byte_count(format, shape):
    elements, size = block_sizes(format)
    return math.prod(shape) // elements * size


class Reader:
    """A GGUF file's header. `scalar_bytes` is what it steps over for a value that is not in an array."""

    def __init__(self, path, scalar_bytes=SCALAR_BYTES):
        self.content = Path(path).read_bytes()
        self.stream = io.BytesIO(self.content)
        self.alignment = 32
        self.tensors = {}
        _, _, tensor_count, key_count = self.take("IIQQ")
        for _ in range(key_count):
            key, (kind,) = self.text(), self.take("I")
            if key == "general.alignment":
                (self.alignment,) = self.take("I")
            else:
                self.skip(kind, scalar_bytes)
        for _ in range(tensor_count):
            name, (axes,) = self.text(), self.take("I")
            extents, (kind, offset) = self.take(f"{axes}Q"), self.take("IQ")
            self.tensors[name] = extents[::-1], gguf.GGMLQuantizationType(kind).name, offset
        self.start = self.aligned(self.stream.tell())

    def take(self, fields):
        return struct.unpack("<" + fields, self.stream.read(struct.calcsize("<" + fields)))

    def text(self):
        return self.stream.read(min(*self.take("Q"), len(self.content))).decode()

    def skip(self, kind, scalar_bytes):
        if kind == STRING:
            self.text()
        elif kind == ARRAY:
            item, count = self.take("IQ")
            for _ in range(min(count, len(self.content))):
                self.skip_item(item)
        else:
            self.stream.read(scalar_bytes.get(kind, 0))

    def skip_item(self, kind):
        self.skip(kind, SCALAR_BYTES)

    def tensor(self, name):
        shape, format, offset = self.tensors[name]
        return self.values(self.start + offset, format, shape)

    def aligned(self, size):
        return -(-size // self.alignment) * self.alignment

    def values(self, position, format, shape):
        """Bytes after the file's end are zero, as in the last page of a mapping."""
        size = byte_count(format, shape)
        data = self.content[position : position + size].ljust(size, b"\0")
        return dequantized(np.frombuffer(data, np.uint8), format, shape)
