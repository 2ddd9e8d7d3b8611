"""Cases for the `quantize` role: the subject's bytes, decoded by the kit, must come near its input."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from contract_fixtures.arrays import Shape, round_up
from contract_fixtures.plan import PAST_INT16
from contract_fixtures.quantizer_inputs import PURPOSES, input_kinds, quantizer_input

from ..config.discovery import ConfigError
from ..diagnosis.quantizers import diagnose_encoding
from .bench import Bench
from .case import Case, Verdict, case_name
from .encoding import Encoding
from .guards import expect_refusal, ragged


def quantizer_cases(bench: Bench, level: str) -> list[Case]:
    spec, format = bench.spec, bench.format
    if format.codebook:
        raise ConfigError(
            f"{spec.where}.formats: a {format.name} quantizer cannot be checked: honest searches of its codebook "
            "differ by too much for any bound. Remove it from this subject"
        )
    probes = dict.fromkeys((kind, spec.limits.shape(format, shape)) for kind, shape in _probes(bench, level))
    cases = [
        Case(spec.name, format.name, case_name(kind, shape), PURPOSES[kind], partial(_check, bench, kind, shape))
        for kind, shape in probes
    ]
    if spec.guards and format.elements > 1:
        out, in_ = spec.limits.telling_shape(format)
        # With an even row count the elements add up to whole blocks, so a check of the total alone is caught too.
        shape, purpose = (out, in_ + format.elements // 2), "a row that ends inside a block is refused"
        cases.append(Case(spec.name, format.name, case_name("ragged", shape), purpose, partial(_ragged, bench, shape)))
    return cases


def _probes(bench: Bench, level: str) -> Iterator[tuple[str, Shape]]:
    format, unit = bench.format, bench.format.unit
    yield from ((kind, bench.spec.limits.telling_shape(format)) for kind in input_kinds(format))
    shapes = [(1, unit), (33, 5 * unit)]
    if level != "quick":
        shapes += [(7, 9 * unit), (64, 8 * unit), (96, 7 * unit), (515, 2 * unit), (3, round_up(11008, unit))]
    if level == "thorough":
        shapes += [(2 * unit, 3 * unit), (PAST_INT16, unit)]
    yield from (("steps", shape) for shape in shapes)


def _check(bench: Bench, kind: str, shape: Shape) -> Verdict:
    values = quantizer_input(bench.format, kind, shape)
    encoding = Encoding(bench.format, values, bench.subject.quantize(values, bench.format.name))
    if encoding.holds:
        return Verdict("passed", share=encoding.share)
    return Verdict("failed", encoding.summary(), diagnose_encoding(bench, encoding))


def _ragged(bench: Bench, shape: Shape) -> Verdict:
    attempt = partial(bench.subject.quantize, np.ones(shape, np.float32), bench.format.name)
    return expect_refusal(attempt, ragged(bench.format, shape[1]))
