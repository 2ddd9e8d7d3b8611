"""Subjects for the tests, written on `gguf` and NumPy alone, and a way to run one without pytest."""

from pathlib import Path

import gguf
import numpy as np

from contract_fixtures import load_contract
from contract_fixtures.suite.accuracy import Accuracy
from contract_fixtures.suite.scope import Limits
from layout_conformance.config.model import Config, Options
from layout_conformance.running.runner import Suite
from layout_conformance.selftest.specimen import in_process
from layout_conformance.subjects.spec import SubjectSpec


def has_gguf_decoder(name):
    try:
        kind = gguf.GGMLQuantizationType[name]
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except (KeyError, NotImplementedError):
        return False
    return True


CONTRACT = load_contract()
IN_GGUF = [name for name in CONTRACT.formats if has_gguf_decoder(name)]


def grid(weight):
    """The blocks as [out, blocks, bytes]."""
    elements, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[weight.format]]
    out, blocks = weight.shape[0], weight.shape[1] // elements
    if weight.layout == "ROW_MAJOR":
        return weight.data.reshape(out, blocks, size)
    return weight.data.reshape(blocks, out, size).transpose(1, 0, 2)


def dequantize(blocks, format):
    return gguf.dequantize(np.ascontiguousarray(blocks).reshape(len(blocks), -1), gguf.GGMLQuantizationType[format])


def decode(weight):
    return dequantize(grid(weight), weight.format)


def multiply(matrix, x):
    return x @ matrix.T


def suite(
    role,
    function,
    format,
    *,
    prepare=None,
    level="quick",
    precision="f32",
    approximate=False,
    x_format=None,
    layout="ROW_MAJOR",
    **limits,
):
    limits = Limits(**limits).within(CONTRACT.layout(layout))
    spec = SubjectSpec(
        "it", role, (format,), layout, accuracy=Accuracy(precision, approximate, x_format=x_format), limits=limits
    )
    return Suite(Config(Path(), CONTRACT, {"it": spec}), Options(level), {"it": in_process(spec, function, prepare)})


def failures(suite):
    """The verdicts that are not passes, as the cases run."""
    return (verdict for case in suite.cases if (verdict := suite.run(case)).outcome != "passed")
