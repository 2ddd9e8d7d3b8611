"""`compare` between a folder and GGUF: right conversions hold, and each fault is named in its tensor alone."""

import gguf
import numpy as np
import pytest

from compare_models import (
    CONFIG,
    HEADS,
    KV_HEADS,
    WIDTH,
    WORDS,
    findings,
    gaussian,
    gguf_tensors,
    permuted,
    report_of,
    run,
    source_tensors,
    write_folder,
    write_gguf,
)

SOURCE = source_tensors()
Q, K, UP, OUT = (f"blk.1.{role}.weight" for role in ("attn_q", "attn_k", "ffn_up", "attn_output"))
EMBEDDING, HEAD, NORM = "token_embd.weight", "output.weight", "blk.1.attn_norm.weight"
RAW_Q, RAW_K = (SOURCE[f"model.layers.1.self_attn.{role}_proj.weight"] for role in "qk")
IMATRIX = ["quantize.imatrix.entries_count"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("source"), SOURCE)


@pytest.fixture
def model(tmp_path):
    return tmp_path / "model.gguf"


def with_values(values, where, new):
    values[where] = new
    return values


@pytest.mark.parametrize("format", ["F32", "F16", "BF16", "Q8_0", "Q5_1", "Q4_0", "Q4_1", "MXFP4", "TQ1_0", "TQ2_0"])
def test_a_right_conversion_holds_and_its_error_is_ggufs(source, model, format):
    report = report_of(source, write_gguf(model, gguf_tensors(SOURCE), format))
    assert report["counts"] == {"holds": len(SOURCE), "fault": 0, "unjudged": 0}
    row, kind = next(row for row in report["tensors"] if row["label"] == K), gguf.GGMLQuantizationType[format]
    error = np.linalg.norm(gguf.dequantize(gguf.quantize(RAW_K, kind), kind) - RAW_K) / np.linalg.norm(RAW_K)
    assert (row["relation"], row["expected"], row["error"]) == ("permuted", "permuted:2", pytest.approx(error, 1e-3))


# The tensor, what is done to it, the relation, and some of the words.
FAULTS = {
    "no permutation": (Q, lambda w: RAW_Q, "same", "should hold it with the q/k permutation for 8 heads"),
    "permuted twice": (Q, lambda w: permuted(w, HEADS), "permuted", "for 8 heads, applied twice"),
    "query heads for k": (K, lambda w: permuted(RAW_K, HEADS), "permuted", "for 8 heads, and should"),
    "permuted needlessly": (OUT, lambda w: permuted(w, 4), "permuted", "for 4 heads, and should hold it unchanged"),
    "transposed": (OUT, lambda w: w.T, "transposed", "transposed"),
    "transposed with its shape": (UP, lambda w: w.T, "transposed", "transposed"),
    "only the shape transposed": (UP, lambda w: w.reshape(WIDTH, -1), "transposed", "its values are not"),
    "another layer's": (UP, lambda w: SOURCE["model.layers.0.mlp.up_proj.weight"], "other-tensor", "layers.0.mlp.up"),
    "head tied": (HEAD, lambda w: SOURCE["model.embed_tokens.weight"], "other-tensor", "as if the head were tied"),
    "halved": (UP, lambda w: w / 2, "scaled", "scaled by a constant"),
    "negated": (UP, lambda w: -w, "scaled", "scaled by a constant"),
    "zeros": (UP, lambda w: w * 0, "scaled", "all zero"),
    "rows reversed": (UP, lambda w: w[::-1], "reordered", "row 0 holds the source's row 511"),
    "columns swapped": (UP, lambda w: w[:, np.arange(WIDTH) ^ 1], "reordered", "column 0 holds column 1"),
    "a row repeated": (
        EMBEDDING,
        lambda w: with_values(w, 77, w[78]),
        "wrong-rows",
        "row 77 holds the source's row 78",
    ),
    "a row of noise": (EMBEDDING, lambda w: with_values(w, 5, gaussian((1, WIDTH), 1)), "wrong-rows", "row 5 of 320"),
    "last rows zero": (UP, lambda w: with_values(w, slice(504, None), 0), "wrong-rows", "rows 504 to 511"),
    "last row cut": (EMBEDDING, lambda w: w[:-1], "shape", "319 rows"),
    "noise": (UP, lambda w: gaussian(w.shape, 1), "differs", "unrelated"),
    "another norm": (NORM, lambda w: SOURCE["model.norm.weight"], "other-tensor", "model.norm.weight"),
    "norm shifted": (NORM, lambda w: w + 1, "shifted", "by 1"),
    "one number of a norm": (NORM, lambda w: with_values(w, 9, w[9] * 1.01), "wrong-rows", "element 9"),
    "a NaN": (NORM, lambda w: with_values(w, 9, np.nan), "not-finite", "1 of them"),
}


@pytest.mark.parametrize("format", ["F16", "Q4_0", "TQ2_0"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named(source, model, fault, format):
    (name, change, relation, words), tensors = FAULTS[fault], gguf_tensors(SOURCE)
    write_gguf(model, tensors | {name: change(tensors[name])}, format)
    (row,) = (row for row in report_of(source, model)["tensors"] if row["status"] != "holds")
    assert (row["label"], row["status"], row["relation"]) == (name, "fault", relation)
    assert words in f"{row['message']}: {row['detail']}"


def one_step_up(blocks):
    blocks[..., 2:] += np.uint8(0x11) * ((blocks[..., 2:] & 15 < 15) & (blocks[..., 2:] < 0xF0))


def scales_of(number):
    return lambda blocks: with_values(blocks, (..., slice(2)), np.array([number], np.float16).view(np.uint8))


# Each changes Q4_0's `[rows, blocks, bytes]` in place.
BYTE_FAULTS = {
    "one step": (one_step_up, "shifted-by-step"),
    "scales not applied": (scales_of(1), "scaled"),
    "an infinite scale": (lambda blocks: scales_of(np.inf)(blocks[3, 2]), "not-finite"),
    "a huge scale": (lambda blocks: scales_of(60000)(blocks[3, 2]), "wrong-blocks"),
    "one block is its neighbour": (lambda blocks: with_values(blocks, (300, 5), blocks[300, 4]), "wrong-blocks"),
    "every last block lost": (lambda blocks: with_values(blocks, (slice(None), -1), 0), "wrong-blocks"),
    "nibbles": (lambda b: with_values(b, (..., slice(2, None)), b[..., 2:] << 4 | b[..., 2:] >> 4), "reordered"),
}


@pytest.mark.parametrize("keys", [[], IMATRIX], ids=["plain", "calibrated"])
@pytest.mark.parametrize("fault", BYTE_FAULTS)
def test_a_fault_in_the_bytes_is_named(source, model, fault, keys):
    tensors = gguf_tensors(SOURCE)
    tensors[UP] = gguf.quantize(tensors[UP], gguf.GGMLQuantizationType.Q4_0)
    BYTE_FAULTS[fault][0](tensors[UP].reshape(len(tensors[UP]), -1, 18))
    assert findings(source, write_gguf(model, tensors, keys=keys)) == {UP: f"fault {BYTE_FAULTS[fault][1]}"}


def test_the_same_error_is_rounding_in_one_format_and_a_fault_in_a_finer_one(source, model):
    tensors = gguf_tensors(SOURCE)
    tensors[UP] *= 1 + gaussian(tensors[UP].shape, 1)
    assert findings(source, write_gguf(model, tensors, "Q4_0")) == {}
    assert findings(source, write_gguf(model, tensors, "Q8_0")) == {UP: "fault differs"}


def test_error_that_only_calibration_explains_needs_an_importance_matrix(source, model):
    tensors = gguf_tensors(SOURCE)
    tensors[UP][7, :32] *= 0.55
    assert findings(source, write_gguf(model, tensors)) == {UP: "fault wrong-blocks"}
    assert findings(source, write_gguf(model, tensors, keys=IMATRIX)) == {}
    for values in tensors.values():
        if values.ndim > 1:
            values[9, :32] *= 0.55
    assert set(findings(source, write_gguf(model, tensors)).values()) == {"unjudged differs"}


@pytest.mark.parametrize("format", ["F16", "Q8_0", "Q4_0", "Q4_1", "MXFP4", "TQ2_0"])
def test_outliers_dead_rows_and_constant_rows_are_no_faults(tmp_path, model, format):
    tensors = {name: values.copy() for name, values in SOURCE.items()}
    up, embedding = tensors["model.layers.1.mlp.up_proj.weight"], tensors["model.embed_tokens.weight"]
    up[:, 17] *= 64
    up[3, 200] = 512
    embedding[:4] *= np.float32([[0], [2**-70], [2**-16], [2**-10]])
    embedding[5] = 0.375
    assert findings(write_folder(tmp_path / "odd", tensors), write_gguf(model, gguf_tensors(tensors), format)) == {}


@pytest.mark.parametrize("format", ["Q4_0", "Q4_1", "MXFP4", "TQ1_0"])
def test_ternary_weights_all_round_one_way_and_hold(tmp_path, model, format):
    name = "model.layers.1.mlp.up_proj.weight"
    tensors = SOURCE | {name: np.sign(SOURCE[name]) * (np.abs(SOURCE[name]) > 0.01) * np.float32(7.5 / 256)}
    source, converted = write_folder(tmp_path / "ternary", tensors), gguf_tensors(tensors)
    assert findings(source, write_gguf(model, converted, format)) == {}
    assert findings(source, write_gguf(model, converted | {UP: converted[UP] / 2}, format)) == {UP: "fault scaled"}


def test_a_missing_tensor_is_a_fault_and_an_extra_one_is_not_judged(source, model):
    tensors = gguf_tensors(SOURCE) | {"rope_freqs.weight": gaussian((16,), 1), "blk.0.attn_v.bias": np.zeros(64, "f")}
    assert findings(source, write_gguf(model, tensors)) == {}
    tensors["blk.2.ffn_up.weight"] = tensors.pop(UP)
    expected = {"model.layers.1.mlp.up_proj.weight": "fault missing", "blk.2.ffn_up.weight": "unjudged extra"}
    assert findings(source, write_gguf(model, tensors)) == expected
    assert findings(source, model, "--expect", "blk.2.*=ignored", "--expect", "*1.mlp.up*=ignored") == {}


def test_tied_heads(source, tmp_path, model):
    tied = {name: values for name, values in SOURCE.items() if name != "lm_head.weight"}
    tied_source, embedding = write_folder(tmp_path / "tied", tied), SOURCE["model.embed_tokens.weight"]
    write_gguf(model, gguf_tensors(tied))
    assert findings(tied_source, model) == {}
    assert findings(write_folder(tmp_path / "copy", tied | {"lm_head.weight": embedding}), model) == {}
    assert findings(source, model) == {EMBEDDING: "fault tied-head"}
    assert findings(tied_source, write_gguf(model, gguf_tensors(tied) | {HEAD: embedding})) == {}
    assert findings(tied_source, write_gguf(model, gguf_tensors(SOURCE))) == {HEAD: "fault differs"}


def test_a_config_must_not_tie_or_untie_the_head(source, tmp_path):
    expected = {"model.embed_tokens.weight": "fault tied-head"}
    assert findings(source, write_folder(tmp_path / "a", SOURCE, CONFIG | {"tie_word_embeddings": True})) == expected
    tied = {name: values for name, values in SOURCE.items() if name != "lm_head.weight"}
    untied = write_folder(tmp_path / "b", tied, CONFIG | {"tie_word_embeddings": False})
    assert findings(write_folder(tmp_path / "c", tied, CONFIG | {"tie_word_embeddings": True}), untied) == expected


def test_a_padded_vocabulary(source, tmp_path, model):
    tensors = gguf_tensors(SOURCE)
    padded = tensors | {name: np.pad(tensors[name], ((0, 64), (0, 0))) for name in (EMBEDDING, HEAD)}
    assert findings(source, write_gguf(model, padded)) == {}
    padded[EMBEDDING][WORDS - 1] = 0
    padded[HEAD][WORDS] = 1
    assert findings(source, write_gguf(model, padded)) == {EMBEDDING: "fault wrong-rows", HEAD: "unjudged padded"}
    write_gguf(model, tensors | {name: tensors[name][:300] for name in (EMBEDDING, HEAD)})
    assert findings(write_folder(tmp_path / "roomy", SOURCE, CONFIG | {"vocab_size": 300}), model) == {}


def test_what_is_meant_depends_on_the_architecture(source, model):
    rotary = [f"blk.{layer}.attn_{role}.weight" for layer in (0, 1) for role in "kq"]
    plain, llamas = gguf_tensors(SOURCE, permutes=False), gguf_tensors(SOURCE)
    assert findings(source, write_gguf(model, plain, architecture="qwen2")) == {}
    assert findings(source, write_gguf(model, llamas, architecture="qwen2")) == dict.fromkeys(rotary, "fault permuted")
    norms = {name: values + 1 for name, values in plain.items() if "norm" in name}
    assert findings(source, write_gguf(model, plain | norms, architecture="gemma")) == {}
    assert findings(source, write_gguf(model, plain, architecture="gemma")) == dict.fromkeys(norms, "fault same")


def test_an_unknown_architectures_change_is_described_until_it_is_expected(source, model):
    tensors = gguf_tensors(SOURCE)
    write_gguf(model, tensors, architecture="novel")
    result = run(source, model)
    assert result.exit_code == 2
    assert f"unjudged [permuted]: it holds the source with the q/k permutation for {KV_HEADS} heads" in result.stdout
    assert "blk.*.attn_k.weight in 2 layers" in result.stdout
    expect = ["--expect", "*.attn_q.weight=permuted", "--expect"]
    assert findings(source, model, *expect, "*.k_proj.weight=permuted:2") == {}
    assert set(findings(source, model, *expect, "*.attn_k.weight=permuted:4").values()) == {"fault permuted"}
    partly = tensors | {UP: np.vstack([permuted(tensors[UP][:128], 2), tensors[UP][128:]])}
    assert findings(source, write_gguf(model, partly, architecture="novel"))[UP] == "unjudged wrong-rows"
    tensors[UP][3] = 0
    assert findings(source, write_gguf(model, tensors, architecture="novel"))[UP] == "fault wrong-rows"


def test_without_a_head_count_a_permutation_is_not_judged(tmp_path, model):
    bare = write_folder(tmp_path / "bare", SOURCE, {}) / "model.safetensors"
    found = findings(bare, write_gguf(model, gguf_tensors(SOURCE) | {Q: RAW_Q}))
    assert (found[K], found[Q]) == ("unjudged permuted", "fault same")


def test_gguf_as_the_source(source, tmp_path, model):
    exact = write_gguf(tmp_path / "exact.gguf", gguf_tensors(SOURCE), "BF16")
    assert findings(exact, source) == {}
    assert findings(exact, write_gguf(model, gguf_tensors(SOURCE))) == {}
    for format in ("Q4_0", "Q8_0"):
        assert set(findings(write_gguf(model, gguf_tensors(SOURCE), format), exact).values()) == {"unjudged finer"}
    assert findings(exact, write_gguf(model, gguf_tensors(SOURCE) | {Q: RAW_Q})) == {Q: "fault permuted"}


def test_tensors_without_names_are_paired_by_value(source, model):
    tensors = {f"t{number}": values for number, values in enumerate(reversed(gguf_tensors(SOURCE).values()))}
    report = report_of(source, write_gguf(model, tensors))
    assert report["outcome"] == "holds"
    pairs = {row["source"]["name"]: row["label"] for row in report["tensors"]}
    assert pairs == dict(zip(reversed(SOURCE), tensors, strict=True))
    k, up = (pairs[f"model.layers.1.{name}_proj.weight"] for name in ("self_attn.k", "mlp.up"))
    write_gguf(model, tensors | {k: RAW_K, up: tensors[up] * 2})
    assert findings(source, model) == {k: "fault same", up: "fault scaled"}


def test_a_swap_is_seen_under_unknown_names_that_number_their_layers(source, model):
    tensors = {name.replace("blk", "stage").replace("ffn", "f"): each for name, each in gguf_tensors(SOURCE).items()}
    assert findings(source, write_gguf(model, tensors)) == {}
    names = ["stage.0.f_up.weight", "stage.1.f_up.weight"]
    write_gguf(model, tensors | {names[0]: tensors[names[1]], names[1]: tensors[names[0]]})
    assert findings(source, model) == dict.fromkeys(names, "fault other-tensor")


@pytest.mark.parametrize("spread", [1, 0.05], ids=["plain to see", "hidden in the rounding"])
def test_folded_scales_are_neither_passed_nor_faults(source, model, spread):
    tensors, random = gguf_tensors(SOURCE), np.random.default_rng(0)
    first, second = (np.exp(spread * random.uniform(-1, 1, size)).astype("f") for size in (WIDTH, 2 * WIDTH))
    tensors["blk.1.ffn_norm.weight"] /= first
    tensors["blk.1.ffn_gate.weight"] *= first
    tensors[UP] *= first / second[:, None]
    tensors["blk.1.ffn_down.weight"] *= second
    found = findings(source, write_gguf(model, tensors))
    assert found["blk.1.ffn_norm.weight"] == "unjudged folded"
    assert set(found.values()) <= {"unjudged folded", "unjudged column-scaled"}
    tensors = gguf_tensors(SOURCE)
    tensors["blk.1.ffn_norm.weight"] /= first
    assert findings(source, write_gguf(model, tensors)) == {"blk.1.ffn_norm.weight": "fault differs"}


@pytest.mark.parametrize("factor", [1.5, 2, 3, 10])
def test_a_few_scaled_columns_are_no_fault(source, model, factor):
    tensors = gguf_tensors(SOURCE)
    tensors[UP][:, 5::16] *= factor
    assert findings(source, write_gguf(model, tensors, "Q5_0")) == {UP: "unjudged column-scaled"}


def test_a_sample_finds_a_tensors_fault_and_says_what_it_left(source, model):
    write_gguf(model, gguf_tensors(SOURCE))
    report = report_of(source, model, "--sample")
    assert report["outcome"] == "holds"
    assert report["values"] == sum(values.size for values in SOURCE.values()) > 20 * report["values_read"]
    assert f"did not read {report['values'] - report['values_read']:,} of" in run(source, model, "--sample").stdout
    write_gguf(model, gguf_tensors(SOURCE) | {K: permuted(RAW_K, HEADS), Q: RAW_Q})
    assert findings(source, model, "--sample") == {K: "fault permuted", Q: "fault same"}
