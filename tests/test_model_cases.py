"""`--layout-gguf`: real tensors catch faults, and never fail a right subject."""

import gguf
import numpy as np
import pytest

from checkpoint_files import cli, faults_of, random_tensor, run_subject, swap_grid, write_gguf
from layout_conformance.errors import ConfigError
from layout_conformance.running.cases import model
from test_loaders import load

CANONICAL = 'layout = "ROW_MAJOR"\n'


def quantized(format, shape, seed=0):
    values = np.random.default_rng(seed).standard_t(3, shape).astype(np.float32) / 50
    values[..., :32] *= np.arange(shape[-2])[:, None] % 3 > 0 if len(shape) > 1 else 0  # blocks of zeros
    return format, shape, gguf.quantize(values, gguf.GGMLQuantizationType[format])


def decode(weight):
    return gguf.dequantize(weight.data, gguf.GGMLQuantizationType[weight.format]).reshape(weight.shape)


def matmul(weight, x):
    return x @ decode(weight).T


@pytest.fixture
def path(tmp_path):
    tensors = {
        "a": quantized("Q4_0", (10, 160)),
        "b": quantized("Q4_0", (10, 160), seed=1),
        "../c [1]::\x1b": quantized("Q4_0", (3, 6, 96)),
        "norm": quantized("F32", (96,)),
    }
    return write_gguf(tmp_path / "m.gguf", tensors)


def run(path, role, function, formats=("Q4_0",), keys=CANONICAL, **options):
    return run_subject(path.parent, role, function, formats, keys=keys, only="/model-", gguf=path, **options)


def test_one_case_for_each_format_and_shape_or_for_all(path):
    ids = ["s/Q4_0/model-a/10x160", "s/Q4_0/model-..%2Fc%20%5B1%5D%3A%3A%1B/3x6x96"]
    assert list(run(path, "matmul", matmul, ["Q4_0", "F32"])) == ids
    assert set(run(path, "matmul", matmul, gguf_all=True)) == {*ids, "s/Q4_0/model-b/10x160"}


def convert(weight):
    return swap_grid(weight.data.reshape(weight.shape[0], -1, 18))


@pytest.mark.parametrize("slab", [1 << 20, 500])
@pytest.mark.parametrize(
    ("role", "function", "formats", "keys"),
    [
        ("matmul", matmul, ["Q4_0"], CANONICAL),
        ("decode", decode, ["Q4_0", "F32"], CANONICAL),
        ("convert", convert, ["Q4_0"], 'layout = "INPUT_BLOCK_MAJOR"'),
        ("load", load, ["Q4_0", "F32"], ""),
        ("load", load, ["Q4_0"], ""),
    ],
)
def test_right_subjects_pass_and_one_wrong_last_value_fails(path, monkeypatch, slab, role, function, formats, keys):
    def spoilt(*arguments):
        result = function(*arguments).copy()
        result.reshape(-1)[-1] += 1
        return result

    monkeypatch.setattr(model, "PACKED_SLAB", slab)
    monkeypatch.setattr(model, "DECODED_SLAB", slab)
    monkeypatch.setattr("layout_conformance.roles.load.DECODED_SLAB", slab)
    assert faults_of(run(path, role, function, formats, keys, gguf_all=True)) == set()
    assert {verdict.outcome for verdict in run(path, role, spoilt, formats, keys).values()} == {"failed"}


def test_a_wrong_layout_is_named(path):
    assert faults_of(run(path, "matmul", matmul, keys='layout = "INPUT_BLOCK_MAJOR"')) == {"wrong-layout"}


def test_shapes_are_fitted_to_the_subjects_limits(path):
    def strict(weight, x):
        assert (weight.shape[0] % 8, weight.shape[1] % 64, len(x) <= 2) == (0, 0, True)
        return matmul(weight, x)

    limits = "rows_multiple = 8\nin_multiple = 64\nmax_batch = 2"
    assert faults_of(run(path, "matmul", strict, keys=CANONICAL + limits)) == set()


def test_relayouts_output_gives_the_same_weights(path):
    def seen(model_path):
        weights = []
        run(model_path, "decode", lambda weight: weights.append(weight.data.tobytes()) or decode(weight))
        return weights

    cli("relayout", path, path.with_name("out.gguf"), "--layout", "INPUT_BLOCK_MAJOR")
    assert seen(path.with_name("out.gguf")) == seen(path)


def test_bytes_that_engines_disagree_on_fail_no_one(tmp_path):
    def another_reading(values_of):
        def function(*arguments):
            with np.errstate(all="ignore"):
                values = values_of(*arguments)
            return np.where(np.isfinite(values) & (np.abs(values) > 1e-37), values, 0)

        return function

    def clamps_minus_128(weight):
        blocks = weight.data.reshape(-1, 34).copy()
        blocks[:, 2:][blocks[:, 2:] == 128] = 129
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0).reshape(weight.shape)

    formats = ["Q8_0", "MXFP4", "BF16", "Q4_K"]
    path = write_gguf(tmp_path / "m.gguf", {format: random_tensor(format, (64, 1024)) for format in formats})
    assert faults_of(run(path, "decode", another_reading(decode), formats)) == set()
    assert faults_of(run(path, "load", another_reading(load), formats, "")) == set()
    assert faults_of(run(path, "decode", clamps_minus_128, ["Q8_0"])) == set()
    assert faults_of(run(path, "matmul", matmul, formats)) == set()


def test_outliers_do_not_fail_a_plain_float32_loop(tmp_path):
    def in_order(weight, x):
        return np.cumsum(x[:, None] * decode(weight), axis=2, dtype=np.float32)[..., -1]

    values = np.random.default_rng(0).normal(0, 1e-3, (64, 1024)).astype(np.float32)
    values[:, 0] = 3000
    path = write_gguf(tmp_path / "m.gguf", {"w": ("F32", values.shape, values)})
    assert faults_of(run(path, "matmul", in_order, ["F32"])) == set()


def test_an_unknown_type_is_reported(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", {"odd": (99, (64,), np.ones(40, np.uint8)), "w": quantized("Q4_0", (4, 96))})
    outcomes = {name: verdict.outcome for name, verdict in run(path, "matmul", matmul).items()}
    assert outcomes == {"s/Q4_0/model-w/4x96": "passed", "s/type99/model-odd/64": "skipped"}


def test_a_model_that_no_subject_takes_is_an_error(path):
    with pytest.raises(ConfigError, match="which has Q4_0, F32"):
        run(path, "matmul", matmul, ["Q8_0"])
