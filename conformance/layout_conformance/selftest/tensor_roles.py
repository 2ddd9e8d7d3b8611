"""One engine for formats of several tensors, as a specimen in each role."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from .engine import multiply
from .specimen import Open, Specimen, calling
from .tensor_engine import Engine
from .tensor_parts import CHECKPOINT, IN_FOLDERS


@dataclass(frozen=True)
class Variant:
    fault: str
    name: str
    engine: Engine
    shown_by: str = ""
    level: str = "standard"

    def decoder(self, *formats: str, layout: str = CHECKPOINT) -> Specimen:
        return self._specimen("", "decode", calling(self.engine.read), formats, layout=layout)

    def kernel(self, *formats: str, layout: str = CHECKPOINT) -> Specimen:
        return self._specimen("", "matmul", calling(multiply, self.engine.read), formats, layout=layout)

    def loader(self, *formats: str) -> Specimen:
        return self._specimen("", "load", calling(self.engine.load), formats)

    def readers(self, *formats: str, layout: str = CHECKPOINT) -> Iterator[Specimen]:
        """A decoder, a kernel and, where a folder can hold the weight, a loader."""
        yield self.decoder(*formats, layout=layout)
        yield self.kernel(*formats, layout=layout)
        in_folders = [name for name in formats if name in IN_FOLDERS]
        if in_folders and layout == CHECKPOINT:
            yield self.loader(*in_folders)

    def quantizer(self, *formats: str) -> Specimen:
        return self._specimen("", "quantize", calling(self.engine.quantize), formats)

    def mover(self, *formats: str, source: str = CHECKPOINT, layout: str = CHECKPOINT) -> Specimen:
        move = calling(partial(self.engine.move, layout))
        return self._specimen(f", {source} to {layout}", "convert", move, formats, source_layout=source, layout=layout)

    def translator(self, *formats: str, to: str) -> Specimen:
        return self._specimen(f", to {to}", "convert", calling(partial(self.engine.translate, to)), formats, to=to)

    def requantizer(self, *formats: str, to: str) -> Specimen:
        convert = calling(partial(self.engine.requantize, to))
        return self._specimen(f", requantized to {to}", "convert", convert, formats, to=to)

    def _specimen(self, suffix: str, role: str, open: Open, formats: tuple[str, ...], **declares: Any) -> Specimen:
        name = self.name + suffix
        return Specimen(self.fault, name, role, open, formats, declares, shown_by=self.shown_by, level=self.level)
