"""Faults that need a real model's sizes fail at the default level, each beside a twin that passes."""

import math
from contextlib import closing

import numpy as np
import pytest

import subjects
import tensor_subjects
from contract_fixtures import PackedWeight, fixture, load_contract
from contract_fixtures.suite.accuracy import Accuracy, Stages
from contract_fixtures.suite.calls import make_call
from contract_fixtures.suite.large import large_shape
from contract_fixtures.suite.plan import plan
from contract_fixtures.suite.scope import Scope
from contract_fixtures.suite.tolerance import outside
from layout_conformance.errors import ConfigError
from layout_conformance.roles import ROLES
from own_suites import failing, is_failed, suite_of

CONTRACT = load_contract()


def matrix(weight):
    decoders = {"AWQ": tensor_subjects.decode_awq, "MLX": tensor_subjects.decode_mlx}
    return decoders.get(weight.format[:3], subjects.decode)(weight)


def without_columns(start):
    return lambda values: np.where(np.arange(values.shape[1]) < start(values.shape[1]), values, 0)


def with_the_next_block(values):
    return np.roll(values, 32, axis=1)


# When the fault strikes, by batch, out and in; and what it does to the matrix.
KERNEL_FAULTS = {
    "the loop over in stops in a prefill": (lambda b, o, i: b > 128, without_columns(lambda _: 256)),
    "half is lost if both axes are large": (lambda b, o, i: min(o, i) >= 1024, without_columns(lambda i: i // 2)),
    "a very long batch of several blocks": (lambda b, o, i: b >= 1024 and i > 256, with_the_next_block),
    "a batch of thousands, of several blocks": (lambda b, o, i: b >= 4096 and i > 256, with_the_next_block),
    "split-K loses a part": (lambda b, o, i: 1 < b <= 32 and o >= 1024 <= i, without_columns(lambda i: i - 256)),
    "the aligned prefill": (lambda b, o, i: b % 64 == o % 256 == i % 256 == 0 and o >= 1024, with_the_next_block),
    "a ragged prefill": (lambda b, o, i: b > 512 and b % 64 and o >= 1024 <= i, with_the_next_block),
    "a whole layer": (lambda b, o, i: min(o, i) >= 4096, without_columns(lambda i: 4096)),
    "a batch past int16": (lambda b, o, i: b > 32767, np.zeros_like),
}


@pytest.mark.parametrize("format", ["Q4_K", "AWQ_B4_G128"])
@pytest.mark.parametrize(("strikes", "spoil"), KERNEL_FAULTS.values(), ids=KERNEL_FAULTS)
def test_a_kernel_that_is_wrong_only_on_real_work_fails(format, strikes, spoil):
    def kernel(weight, x):
        values = matrix(weight)
        return x @ (spoil(values) if strikes(len(x), *weight.shape) else values).T

    assert is_failed(suite_of("matmul", kernel, format), "large", "thin")


@pytest.mark.parametrize(("limit", "words"), [(128, "batch is above 128;"), (1023, "batch is above 1023;")])
def test_the_diagnosis_finds_the_batch_at_which_the_path_changes(limit, words):
    def kernel(weight, x):
        return x @ without_columns(lambda in_: 32 if len(x) > limit else in_)(matrix(weight)).T

    diagnosis = next(failing(suite_of("matmul", kernel, "Q4_0"), "large/256x768/b1152")).diagnosis
    assert diagnosis.fault == "dropped-blocks" and words in diagnosis.message


@pytest.mark.slow
@pytest.mark.parametrize("format", ["Q4_K", "AWQ_B4_G128"])
def test_their_twin_passes(format):
    assert list(failing(suite_of("matmul", lambda weight, x: x @ matrix(weight).T, format))) == []


@pytest.mark.parametrize("format", ["MLX_B4_G64", "Q4_K"])
@pytest.mark.parametrize(
    "strikes",
    [
        lambda ids, shape: ids.size > 32767,
        lambda ids, shape: np.bincount(ids.reshape(-1)).max() > 32767,
        lambda ids, shape: ids.size > 256 and min(shape) >= 1024,
        None,
    ],
    ids=["routed rows", "rows of one expert", "a real prefill", "twin"],
)
def test_experts_that_are_wrong_only_for_many_rows_fail(format, strikes):
    def experts(weights, x, ids):
        products = np.stack([x @ matrix(weight).T for weight in weights])
        y = products[ids, np.arange(len(x))[:, None]]
        return 0 * y if strikes and len(weights) > 1 and strikes(ids, weights[0].shape) else y

    assert is_failed(suite_of("experts", experts, format), "crowded", "large-experts") == (strikes is not None)


@pytest.mark.parametrize("format", ["Q4_0", "IQ2_XS", "GPTQ_B4_G128_ACT", "BNB_NF4_G64_NESTED", "FP8_BLOCK128"])
@pytest.mark.parametrize("role", [role for role in ROLES if role != "model"])  # whose models have their own sizes
def test_every_role_gets_a_weight_that_is_large_on_both_axes(role, format):
    if role == "quantize" and format == "IQ2_XS":
        return
    names = [case.name for case in suite_of(role, print, format).cases]
    assert any("1024x2048" in name for name in names)


def cutting_the_flat_buffer(weight, axis, rank, world):
    if weight.shape[0] % world == 0:
        return np.split(weight.data, world)[rank]
    return np.split(subjects.grid(weight), world, ("out", "in").index(axis))[rank].tobytes()


@pytest.mark.parametrize("format", ["INT8_TENSOR_F32", "INT8_CHANNEL_F32"])
@pytest.mark.parametrize(
    ("seen", "is_wrong"), [(slice(None), False), (slice(8192), True), (slice(-8192, None), True)], ids=str
)
def test_a_peak_that_is_found_in_only_a_part_of_its_group_fails(format, seen, is_wrong):
    def quantize(values, format):
        groups = values.reshape(1 if "TENSOR" in format else len(values), -1)
        scales = np.abs(groups[:, seen]).max(axis=1, keepdims=True) / 127
        codes = np.rint(groups / scales).clip(-127, 127).astype(np.int8)
        return {"weight": codes.reshape(values.shape), "weight_scale": scales}

    assert is_failed(suite_of("quantize", quantize, format), "first-peak", "last-peak") == is_wrong


def test_a_shard_that_takes_any_cut_for_one_of_rows_fails():
    verdict = next(failing(suite_of("shard", cutting_the_flat_buffer, "Q4_0", level="quick"), "shard-in"))
    assert verdict.fault == "flat-buffer"


def cut_by(sizes):
    """A shard whose parts have `sizes(count, world)` rows or blocks. Past the weight's end they are zeros."""

    def shard(weight, axis, rank, world):
        along = ("out", "in").index(axis)
        blocks = subjects.grid(weight)
        ends = np.cumsum([0, *sizes(blocks.shape[along], world)])
        padded = np.concatenate([blocks, np.zeros_like(blocks)], along)
        return padded.take(range(ends[rank], ends[rank + 1]), along).tobytes()

    return shard


def asserting(count, world):
    assert count % world == 0
    return [count // world] * world


@pytest.mark.parametrize("guards", [False, True])
@pytest.mark.parametrize(
    ("sizes", "words"),
    [
        (lambda count, world: [count // world] * world, "loses the last"),
        (lambda count, world: [len(part) for part in np.array_split(range(count), world)], None),
        (lambda count, world: [math.ceil(count / world)] * world, None),
        (lambda count, world: [count, *[0] * (world - 1)], None),
        (asserting, None),
    ],
    ids=["rounds down", "shares the rest", "pads", "gives all to one", "asserts"],
)
def test_an_uneven_cut_is_refused_or_loses_nothing(sizes, words, guards):
    suite = suite_of("shard", cut_by(sizes), "MXFP4", guards=guards)
    cases = [case for case in suite.cases if case.name.startswith("rest-")]
    verdicts = list(failing(suite, "rest-"))
    assert len(cases) == 6 and len(verdicts) == (len(cases) if words else 0)
    assert all(verdict.fault == "uneven-cut" and words in verdict.diagnosis.message for verdict in verdicts)


def test_an_uneven_cut_of_several_tensors_is_judged_by_its_values():
    def by_rows(overlap):
        def shard(weight, axis, rank, world):
            whole = PackedWeight(weight.format, weight.layout, weight.shape, weight.tensors)
            rows = np.array_split(np.arange(weight.shape[0]), world)[rank]
            return whole.take_rows(rows - (overlap and rank > 0))

        return shard

    assert list(failing(suite_of("shard", by_rows(False), "MLX_B4_G64"), "rest-out")) == []
    verdict = next(failing(suite_of("shard", by_rows(True), "MLX_B4_G64"), "rest-out"))
    assert "the part of rank 1 is not the weight from" in verdict.diagnosis.message


ACCURACIES = {
    "f32": Accuracy(),
    "f16": Accuracy("f16"),
    "bf16": Accuracy("bf16"),
    "bf16 added in f32": Accuracy(Stages("bf16", "bf16", "bf16", accumulator="f32")),
    "approximate": Accuracy(approximate=True),
    "bf16, approximate": Accuracy("bf16", approximate=True),
}
TILE_ROWS = 32


def tile_width(shape):
    """Only a row too long for a sweep of every run has wider ones."""
    return 64 if shape[1] <= 16384 else 4096


def what_fails(inputs, accuracy):
    """Whether zeros do, the negated answer, and the loss of each tile in the last whole band."""
    out, in_ = inputs.weight.shape
    allowed, expected = inputs.bounds(accuracy), inputs.expected
    first = max(0, out // TILE_ROWS - 1) * TILE_ROWS
    band = slice(first, first + TILE_ROWS)
    values, width = inputs.weight.decode()[band].astype(np.float64), tile_width((out, in_))
    tiles = []
    for start in range(0, max(1, in_ - width + 1), width):
        lost = inputs.x[:, start : start + width] @ values[:, start : start + width].T
        tiles.append(outside(expected[:, band] - lost, expected[:, band], allowed[:, band]).any())
    return np.array(
        [outside(0 * expected, expected, allowed).any(), outside(-expected, expected, allowed).any(), *tiles]
    )


QUICKLY = {("Q4_0", "bf16, approximate"), ("Q4_K", "bf16"), ("AWQ_B4_G128", "f32")}


@pytest.mark.parametrize(
    ("format", "accuracy"),
    [
        pytest.param(format, name, marks=() if (format, name) in QUICKLY else pytest.mark.slow)
        for format in ("F16", "Q4_0", "Q4_K", "Q6_K", "IQ2_XS", "MXFP4", "AWQ_B4_G128", "FP8_BLOCK128", "CT_NVFP4")
        for name in ACCURACIES
    ],
)
def test_at_each_shape_some_case_fails_zeros_the_negated_answer_and_any_lost_tile(format, accuracy):
    accuracy, failed = ACCURACIES[accuracy], {}
    probes = plan(CONTRACT.format(format), Scope(accuracy=accuracy), multiplies=True).probes
    for probe in sorted(probes, key=lambda probe: probe.kind != "sweep"):
        if not np.all(failed.get(probe.shape, False)):
            failed[probe.shape] = failed.get(probe.shape, False) | what_fails(make_call(probe, CONTRACT), accuracy)
    assert len(failed) > 60
    assert {shape: np.flatnonzero(~each).tolist() for shape, each in failed.items() if not each.all()} == {}


def test_without_its_sweeps_a_wide_bound_would_hide_a_tile():
    accuracy, format = ACCURACIES["approximate"], CONTRACT.format("Q4_0")
    probes = plan(format, Scope(accuracy=accuracy), multiplies=True).probes
    long_rows = [probe for probe in probes if probe.shape == (64, 4096) and probe.kind != "sweep"]
    assert long_rows and not any(what_fails(make_call(probe, CONTRACT), accuracy).all() for probe in long_rows)


def test_a_projects_own_shapes_run_at_every_level_and_under_a_pin():
    def kernel(weight, x):
        return x @ matrix(weight).T * (2 if (weight.shape, len(x)) == ((77, 1120), 19) else 1)

    keys = {"shapes": [[77, 1100]], "batches": [1, 19]}
    for top in ({"level": "quick"}, {"level": "quick", "suite": 1}):
        suite = suite_of("matmul", kernel, "Q4_0", **keys, **top)
        assert [case.name for case in suite.cases if "77x" in case.name] == ["large/77x1120/b1", "large/77x1120/b19"]
        assert [verdict.outcome for verdict in failing(suite, "large")] == ["failed"]


@pytest.mark.parametrize("role", [role for role in ROLES if role != "model"])  # whose models have their own sizes
def test_every_role_takes_shapes_past_the_limit_on_fitted_ones(role):
    with closing(suite_of(role, print, "Q4_0", level="quick", shapes=[[4096, 11008]])) as suite:
        assert any("4096x11008" in case.name for case in suite.cases) and not any(suite.unfitted.values())


def test_batches_alone_go_with_the_large_weight():
    out, in_ = large_shape(CONTRACT.format("Q4_0"), Scope())
    names = [case.name for case in suite_of("matmul", print, "Q4_0", level="quick", batches=[700]).cases]
    assert f"large/{out}x{in_}/b700" in names


@pytest.mark.parametrize(
    ("role", "keys", "words"),
    [
        ("matmul", {"shapes": [4096, 11008]}, r"write it like \[4096, 11008\]"),
        ("matmul", {"shapes": [[1 << 20, 1 << 20]]}, "may have 2,147,483,648 numbers"),
        ("decode", {"batches": [1]}, "only for the roles"),
    ],
)
def test_bad_shapes_and_batches_are_refused(role, keys, words):
    with pytest.raises(ConfigError, match=words):
        suite_of(role, print, "Q4_0", **keys)


def test_the_large_weights_rows_all_differ_within_any_power_of_two():
    suite = suite_of("decode", matrix, "Q4_0")
    case = next(case for case in suite.cases if case.name == "large/1024x2048")
    rows = next(iter(case.given())).reshape(1024, -1)
    assert rows.size == fixture("Q4_0", (1024, 2048)).canonical.data.size
    assert all((rows[shift:] != rows[:-shift]).any(axis=1).all() for shift in (2**power for power in range(10)))
