"""Each class of precision admits the roundings that real engines make in it, and no coarser ones."""

from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from checkpoint_files import write_gguf
from contract_fixtures import PackedWeight
from contract_fixtures.suite.accuracy import Accuracy, Stages
from contract_fixtures.suite.calls import matrix_call
from kernel_parts import TYPES, failing_kinds, through
from subjects import decode, dequantize, grid, suite


def staged(weights, output, weight, x):
    """As diffusers does: decode in one type, then multiply in another."""
    return through(output, through(output, x) @ through(output, through(weights, decode(weight))).T)


def table(weights, output):
    return f'precision = {{weights = "{weights}", output = "{output}"}}'


@pytest.mark.parametrize("format", ["Q4_0", "Q6_K", "F32"])
@pytest.mark.parametrize(("weights", "output"), [("f16", "bf16"), ("f16", "f32"), ("f32", "bf16"), ("bf16", "f16")])
def test_a_kernel_passes_under_its_own_stages(tmp_path, format, weights, output):
    assert (
        failing_kinds(tmp_path, partial(staged, weights, output), format, table(weights, output), level="quick")
        == set()
    )


@pytest.mark.parametrize(
    ("does", "declares"),
    [
        (("f16", "f16"), ("f16", "f32")),
        (("f32", "f16"), ("bf16", "f32")),
        (("bf16", "f32"), ("f16", "f32")),
        (("bf16", "f32"), ("f16", "f16")),
        (("f32", "bf16"), ("bf16", "f16")),
        (("f16", "f32"), ("f32", "f32")),
    ],
)
def test_one_stages_allowance_does_not_cover_anothers_rounding(tmp_path, does, declares):
    found = failing_kinds(tmp_path, partial(staged, *does), "Q4_0", table(*declares), level="quick")
    assert found - {"extreme", "subnormal"}


def sums_in(name, weight, x):
    """One accumulator, rounded at every term."""
    values, x = through(name, decode(weight)).astype(TYPES[name]), x.astype(TYPES[name])
    y = np.zeros((len(x), len(values)), TYPES[name])
    for column in np.flatnonzero(x.any(axis=0)):
        y += x[:, column, None] * values[:, column]
    return y.astype(np.float32)


@pytest.mark.parametrize(("name", "format"), [("f16", "Q4_1"), ("f16", "Q4_K"), ("bf16", "Q4_0")])
def test_output_covers_the_sums(tmp_path, name, format):
    assert failing_kinds(tmp_path, partial(sums_in, name), format, f'precision = "{name}"', level="quick") == set()


def test_but_not_an_accumulator_so_coarse_that_it_drops_the_terms(tmp_path):
    found = failing_kinds(tmp_path, partial(sums_in, "bf16"), "Q4_K", 'precision = "bf16"', only="one-signed/7x")
    assert found == {"one-signed"}


def scale_times_sub_scale_first(weight):
    """As ggml's Vulkan back end and transformers decode IQ2_XXS in fp16."""
    blocks = grid(weight).reshape(-1, 66).copy()
    d = blocks[:, :2].copy().view(np.float16).astype(np.float32)
    subs = (0.5 + (blocks[:, 9::8] >> 4)) * 0.25
    blocks[:, :2] = np.array([1], np.float16).view(np.uint8)
    entries = dequantize(blocks, "IQ2_XXS").reshape(-1, 8, 32) / subs[..., None]
    return through("f16", through("f16", d * subs)[..., None] * entries).reshape(weight.shape)


def flushes(weight):
    blocks = grid(weight).copy()
    blocks[..., :2] *= (blocks[..., 1:2] & 0x7C) != 0
    return dequantize(blocks, weight.format)


@pytest.mark.parametrize("role", ["decode", "matmul"])
def test_a_subnormal_multiplier_may_be_rounded_before_its_code_but_not_flushed(tmp_path, role):
    def failing(decoder):
        subject = decoder if role == "decode" else lambda weight, x: x @ decoder(weight).T
        return failing_kinds(tmp_path, subject, "IQ2_XXS", 'precision = "f16"', role, only="subnormal")

    assert (failing(scale_times_sub_scale_first), failing(flushes)) == (set(), {"subnormal"})


@pytest.mark.parametrize(("bias", "kinds"), [(8, set()), (7.75, {"model-w"})])
def test_the_bias_may_be_added_apart_even_where_every_code_is_small(tmp_path, bias, kinds):
    def as_mlx(weight):
        blocks = grid(weight)
        d = blocks[..., :2].copy().view(np.float16)
        codes = np.concatenate([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], axis=2).astype(np.float16)
        return (d * codes + np.float16(-bias) * d).reshape(weight.shape)

    rng = np.random.default_rng(0)
    blocks = rng.choice(np.array([0x88, 0x89, 0x98, 0x78], np.uint8), (64, 4, 18))
    blocks[..., :2] = rng.uniform(0.01, 0.1, (64, 4, 1)).astype(np.float16).view(np.uint8)
    model = write_gguf(tmp_path / "m.gguf", {"w": ("Q4_0", (64, 128), blocks)})
    assert failing_kinds(tmp_path, as_mlx, "Q4_0", 'precision = "f16"', "decode", gguf=model, only="model") == kinds


@pytest.mark.parametrize(("name", "passes"), [("f16", True), ("bf16", False)])
def test_signed_codes_may_be_lifted_and_their_bias_added_apart(tmp_path, name, passes):
    def as_mlx(weight):
        blocks = grid(weight)
        d = blocks[..., :2].copy().view(np.float16).astype(np.float32)
        return through(name, through(name, d * (blocks[..., 2:] ^ 128)) - 128 * d).reshape(weight.shape)

    assert (failing_kinds(tmp_path, as_mlx, "Q8_0", 'precision = "f16"', "decode", level="quick") == set()) == passes


def test_the_manuals_worked_example():
    block = np.array([0.5], np.float16).tobytes() + bytes([0x99] * 16)
    x = np.eye(1, 32, dtype=np.float32)
    inputs = matrix_call(PackedWeight("Q4_0", "ROW_MAJOR", (1, 32), block), "wide", x, (1,))
    bound = inputs.bounds(Accuracy(Stages(weights="f16", output="bf16"))).item()
    assert bound == pytest.approx((2**-19 + 3 * 2**-11 + 3 * 2**-8) * 4, abs=2e-7)
    assert f"· 4` = {bound:.3f}." in (Path(__file__).parents[1] / "docs/reference/tolerances.md").read_text(
        encoding="utf-8"
    )


def test_a_sum_that_drops_its_terms_is_not_taken_for_a_function_of_the_result():
    def one_bf16_sum(values, x):
        y = np.zeros((len(x), len(values)), ml_dtypes.bfloat16)
        for column in range(x.shape[1]):
            y += np.outer(x[:, column], values[:, column]).astype(y.dtype)
        return y

    run = suite("matmul", one_bf16_sum, "Q2_K", prepare=decode, level="standard", precision="bf16")
    verdict = run.run(next(case for case in run.cases if case.name == "range-light/64x512/b33"))
    assert verdict.outcome == "failed" and verdict.fault != "not-linear"
