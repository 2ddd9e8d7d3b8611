"""A weight of two arrays meets the protocol of formats, and goes through fixtures, the plan and a subject."""

from dataclasses import replace

import numpy as np
import pytest

from contract_fixtures import fixture, matmul_weight_transposed
from contract_fixtures.formats.floats import FLOAT_TYPES, Arithmetic
from layout_conformance.cases.probes import probe_cases
from layout_conformance.runner import open_bench
from layout_conformance.selftest.specimen import in_process
from layout_conformance.subjects.spec import SubjectSpec
from subjects import CONTRACT


class RowScaled:
    """int8 codes, and a power of two for each row."""

    name, elements, unit, is_float, has_codebook, scale_type = "ROW_SCALED", 1, 32, False, False, FLOAT_TYPES["f32"]

    arithmetic = Arithmetic(1)

    def scales_in_row(self, in_):
        return 1

    def checked_shape(self, shape):
        return tuple(shape)

    def accept(self, data, shape):
        return dict(data), tuple(shape)

    def generate(self, content, shape, stream):
        scales = np.ldexp(np.float32(1), -(stream / "scales").below(8, shape[0]).astype(int))
        return {"codes": stream.words(shape[0] * shape[1], "i1").reshape(shape), "scales": scales[:, None]}

    def decode(self, arrays, shape, layout):
        return arrays["codes"] * arrays["scales"]

    def decode_pieces(self, arrays, shape, layout):
        yield slice(None), slice(None), self.decode(arrays, shape, layout)

    def take_rows(self, arrays, shape, rows):
        return {name: array[rows] for name, array in arrays.items()}

    def envelope(self, arrays, shape, layout, with_bias):
        return 128 * arrays["scales"]


FORMAT = RowScaled()
WITH_IT = replace(CONTRACT, formats={**CONTRACT.formats, FORMAT.name: FORMAT})


def right(weight, x):
    return x @ weight.tensors["codes"].T.astype(np.float64) * weight.tensors["scales"].T


def first_scale_for_all(weight, x):
    return x @ weight.tensors["codes"].T.astype(np.float64) * weight.tensors["scales"][0]


def test_the_reference_multiplies_it():
    weight = fixture(FORMAT.name, contract=WITH_IT).canonical
    row_sums = weight.arrays["codes"].sum(axis=1) * weight.arrays["scales"][:, 0]
    assert matmul_weight_transposed(np.ones(96), weight).tolist() == row_sums.tolist()


@pytest.mark.parametrize(("kernel", "holds"), [(right, True), (first_scale_for_all, False)])
def test_a_kernel_of_it_is_judged(kernel, holds):
    subject = in_process(SubjectSpec("s", "matmul", (FORMAT.name,)), kernel)
    cases = probe_cases(open_bench(subject, FORMAT.name, WITH_IT)).cases
    assert len(cases) > 70
    assert all(case.check().outcome == "passed" for case in cases) == holds
