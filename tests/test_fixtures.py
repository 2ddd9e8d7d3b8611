"""What the fixtures and probes promise. Their bytes are pinned by the release gate's test."""

from fractions import Fraction
from itertools import combinations, product

import ml_dtypes
import numpy as np
import pytest

from contract_fixtures import ContractError, fixture
from contract_fixtures.stream import Stream
from contract_fixtures.suite.activations import lattice, spots
from contract_fixtures.suite.calls import make_call
from contract_fixtures.suite.plan import BATCHES, ROWS, plan
from contract_fixtures.suite.probes import Probe
from contract_fixtures.suite.scope import LEVELS, Limits, Scope
from subjects import CONTRACT

FORMATS = list(CONTRACT.formats.values())
each_format = pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)


def blocks_of(format, shape=None, content="wide"):
    return fixture(format.name, shape, content=content).canonical.data.reshape(-1, format.bytes)


@each_format
def test_standard_fixture_hides_nothing(format):
    standard, blocks = fixture(format.name), blocks_of(format)
    assert standard.canonical.shape == (4, 96 if format.is_float else 3 * format.elements)
    assert standard.kernel_native.layout == "INPUT_BLOCK_MAJOR"
    for scale in format.scales:
        values = scale.read(blocks)
        assert len(np.unique(values)) == values.size
        assert (values < 0).any() == scale.type.signed
        assert (values > 0).any()
    if format.codes:
        assert np.array_equal(np.unique(format.codes.packing.read(blocks)), format.codes.allowed)
    if format.sub_scales:
        assert format.sub_scales.read(blocks).all()


@each_format
def test_narrow_weights_are_exact_in_every_precision(format):
    values = fixture(format.name, (64, 4 * format.unit), content="narrow").canonical.decode()
    for dtype in (np.float16, ml_dtypes.bfloat16):
        assert np.array_equal(values.astype(dtype).astype(np.float32), values)


@pytest.mark.parametrize("content", ["wide", "narrow", "extreme", "half-range"])
def test_no_fixture_holds_bytes_that_engines_disagree_on(content):
    def sample(name):
        return blocks_of(CONTRACT.format(name), (128, 1024), content)

    assert not np.isin(sample("MXFP4")[:, 0], [0, 1, 253, 254, 255]).any()
    assert (sample("NVFP4")[:, :4] < 0x7F).all()
    assert (sample("Q8_0")[:, 2:] != 0x80).all()
    assert not (sample("TQ2_0")[:, :64] & sample("TQ2_0")[:, :64] >> 1 & 0x55).any()
    assert np.isin(sample("TQ1_0")[:, :48], [(v * 256 + 242) // 243 for v in range(243)]).all()
    assert np.isin(sample("TQ1_0")[:, 48:52], [(v * 256 + 242) // 243 for v in range(0, 243, 3)]).all()
    assert all(np.isfinite(fixture(each.name, (32, 512), content=content).canonical.decode()).all() for each in FORMATS)


def test_every_finite_f16_pattern_occurs():
    values = make_call(Probe("patterns", "F16", (248, 256)), CONTRACT).weight.data.view("<f2")
    assert np.isfinite(values).all()
    assert len(np.unique(values.view("<u2"))) == 2**16 - 2 * 1024


@pytest.mark.parametrize(("shape", "message"), [((4, 100), "not a multiple"), ((2**20, 2**20), "at most")])
def test_impossible_fixtures_are_refused(shape, message):
    with pytest.raises(ContractError, match=message):
        fixture("Q4_0", shape)


@pytest.mark.parametrize("make", [lattice, spots])
@pytest.mark.parametrize("run", [16, 32, 256, 4096])
def test_activations_survive_rounding(make, run):
    x = make(300, 4096, Stream("test"))
    runs = x.reshape(-1, run)
    step = (np.abs(runs).max(axis=1, keepdims=True) / 127).astype(np.float16).astype(np.float32)
    assert np.array_equal(np.round(runs / np.where(step, step, 1)) * step, runs)
    for exact in (x, x.reshape(-1, 32).sum(axis=1)):
        assert np.array_equal(exact.astype(np.float16), exact)
    assert np.array_equal(x.astype(ml_dtypes.bfloat16).astype(np.float32), x)


@pytest.mark.parametrize("name", ["F32", "Q5_1", "Q6_K", "Q5_K", "MXFP4"])
def test_expected_products_are_exact(name):
    inputs = make_call(Probe("dense", name, (1, 11008), 1), CONTRACT)
    terms = zip(inputs.x[0].tolist(), inputs.weight.decode()[0].tolist(), strict=True)
    assert Fraction(inputs.expected[0, 0]) == sum(Fraction(a) * Fraction(b) for a, b in terms)


def test_standard_level_pairs_every_class_with_every_other():
    def classes(probe):
        blocks = probe.shape[1] // 32
        return probe.shape[0], blocks if blocks < 10 else "long", next((b for b in BATCHES if probe.batch in b), None)

    probes = plan(CONTRACT.format("Q4_0"), Scope(), multiplies=True).probes
    seen = [classes(probe) for probe in probes if probe.kind == "dense"]
    wanted = (ROWS, (1, 2, 3, 5, 7, 8, 9, "long"), BATCHES)
    for a, b in combinations(range(3), 2):
        assert set(product(wanted[a], wanted[b])) <= {(each[a], each[b]) for each in seen}
    assert {1, 2, 3, 8, 9, 16, 17, 31, 33, 65} <= {probe.batch for probe in probes}
    assert {576, 2880, 4096, 11008} <= {probe.shape[1] for probe in probes}


@each_format
def test_each_level_includes_the_one_before(format):
    quick, standard, thorough = (set(plan(format, Scope(level), multiplies=True).probes) for level in LEVELS)
    assert quick < standard < thorough


def test_shapes_are_fitted_and_still_tell_layouts_apart():
    format, limits = CONTRACT.format("Q4_0"), Limits(2, 128, 4)
    probes = plan(format, Scope(limits=limits), multiplies=True).probes
    assert all(each.shape[0] % 2 == 0 and each.shape[1] % 128 == 0 and each.batch <= 4 for each in probes)
    assert probes[0].shape == (6, 128)  # 4 rows of 4 blocks would be square
    assert Limits().within(CONTRACT.layout("GGML_8X8")).telling_shape(format) == (16, 96)
