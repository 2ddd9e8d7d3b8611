"""A subject that reads a private layout, together with the converter that makes it. The two read a known layout."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

from contract_fixtures.formats.layout import OPAQUE

from .base import Ask, Packed, Question, Stack, Subject, SubjectError, Weight


def prepack(converter: Subject, weight: Weight, *, recycle: bool = False) -> Weight:
    if isinstance(weight, Stack):
        return Stack.of_all([prepack(converter, each, recycle=recycle) for each in weight])
    with converter.hold(weight, recycle=recycle) as ask:
        arrays = ask(Question({}, weight.format, weight.shape, params=weight.params, packed=Packed(None)))
    return replace(weight, layout=OPAQUE).holding(arrays)


class Prepacked(Subject):
    def __init__(self, converter: Subject, consumer: Subject) -> None:
        limits = consumer.spec.limits & converter.spec.limits
        super().__init__(replace(consumer.spec, layout=converter.spec.source_layout, limits=limits), consumer.signature)
        self.converter = converter
        self._consumer = consumer

    @contextmanager
    def hold(self, weight: Weight | None, *, recycle: bool = False) -> Iterator[Ask]:
        assert weight is not None
        try:
            packed = prepack(self.converter, weight, recycle=recycle)
        except SubjectError as error:
            raise type(error)(f"is fed by {self.converter.spec.name!r}, which {error}") from None
        with self._consumer.hold(packed, recycle=recycle) as ask:
            yield ask

    def fence(self, names: Collection[str]) -> None:
        self.converter.fence(names)
        self._consumer.fence(names)

    def start(self) -> None:
        self.converter.start()
        self._consumer.start()

    def end_case(self) -> str:
        return self.converter.end_case() + self._consumer.end_case()

    def close(self) -> None:
        self.converter.close()
        self._consumer.close()
