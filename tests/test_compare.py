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
    wrong_rows,
)

SOURCE = source_tensors()
Q, K, UP, OUT = (f"blk.1.{role}.weight" for role in ("attn_q", "attn_k", "ffn_up", "attn_output"))
EMBEDDING, HEAD, NORM = "token_embd.weight", "output.weight", "blk.1.attn_norm.weight"
RAW_Q, RAW_K = (SOURCE[f"model.layers.1.self_attn.{role}_proj.weight"] for role in "qk")
IMATRIX = {"quantize.imatrix.entries_count": 1}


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
    "zeros": (UP, lambda w: w * 0, "zeros", "all zero"),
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


@pytest.mark.parametrize("keys", [{}, IMATRIX], ids=["plain", "calibrated"])
@pytest.mark.parametrize("fault", BYTE_FAULTS)
def test_a_fault_in_the_bytes_is_named(source, model, fault, keys):
    tensors = gguf_tensors(SOURCE)
    tensors[UP] = gguf.quantize(tensors[UP], gguf.GGMLQuantizationType.Q4_0)
    BYTE_FAULTS[fault][0](tensors[UP].reshape(len(tensors[UP]), -1, 18))
    assert findings(source, write_gguf(model, tensors, keys=keys)) == {UP: f"fault {BYTE_FAULTS[fault][1]}"}


@pytest.mark.parametrize(("format", "size"), [("Q8_0", 0.01), ("Q4_0", 0.03), ("MXFP4", 0.1), ("TQ2_0", 0.2)])
def test_an_error_far_below_the_rounding_is_a_fault(source, model, format, size):
    tensors = gguf_tensors(SOURCE)
    tensors[UP] *= 1 + 50 * size * gaussian(tensors[UP].shape, 1)
    assert list(findings(source, write_gguf(model, tensors, format))) == [UP]


@pytest.mark.parametrize("format", ["Q8_0", "Q4_1", "MXFP4", "TQ2_0"])
@pytest.mark.parametrize("fault", ["another block", "a lost block", "two columns", "one value"])
def test_the_smallest_faults_are_seen_in_every_format(source, model, format, fault):
    tensors = gguf_tensors(SOURCE)
    values = tensors["blk.1.ffn_down.weight"]
    if fault == "two columns":
        values[:, [3, 4]] = values[:, [4, 3]]
    elif fault == "one value":
        values[9, np.abs(values[9]).argmax()] *= -1
    else:
        values[9, :256] = values[10, 256:] if fault == "another block" else 0
    (row,) = wrong_rows(source, write_gguf(model, tensors, format))
    assert (row["label"], row["status"]) == ("blk.1.ffn_down.weight", "fault")
    assert row["wrong_columns"] == [3, 4] if fault == "two columns" else row["wrong_rows"] == [9]


@pytest.mark.parametrize(("format", "factor"), [("Q4_1", 1.012), ("MXFP4", 1.04), ("TQ2_0", 1.1)])
def test_a_factor_that_no_single_code_shows_is_a_fault(source, model, format, factor):
    tensors = gguf_tensors(SOURCE)
    assert list(findings(source, write_gguf(model, tensors | {UP: tensors[UP] * factor}, format))) == [UP]


def test_scales_that_are_too_large_are_a_fault_though_every_code_is_the_nearest(source, model):
    groups = SOURCE["model.layers.1.mlp.up_proj.weight"].reshape(-1, 32)
    for factor, expected in ((1, []), (1.5, [UP])):
        scales = (factor * np.abs(groups).max(axis=1, keepdims=True) / 127).astype(np.float16)
        blocks = np.hstack([scales.view(np.uint8), np.rint(groups / scales).astype(np.int8).view(np.uint8)])
        tensors = gguf_tensors(SOURCE) | {UP: blocks.reshape(512, -1)}
        assert list(findings(source, write_gguf(model, tensors, "Q8_0"))) == expected


def test_a_scale_that_was_fitted_afterwards_needs_an_importance_matrix(source, model):
    tensors = gguf_tensors(SOURCE)
    tensors[UP][7, :32] *= 0.7
    assert findings(source, write_gguf(model, tensors)) == {UP: "fault wrong-blocks"}
    assert findings(source, write_gguf(model, tensors, keys=IMATRIX)) == {}
    tensors[UP][7] *= 0.6
    assert findings(source, write_gguf(model, tensors, keys=IMATRIX)) == {UP: "fault wrong-rows"}


@pytest.mark.parametrize(("format", "size"), [("F16", 2**-20), ("Q8_0", 2**-14), ("Q4_0", 2**-19)])
def test_values_lost_to_underflow_are_a_fault(tmp_path, model, format, size):
    name = "model.layers.1.mlp.up_proj.weight"
    for factor, expected in ((2**7, {}), (1, {UP: "fault underflow"})):
        tensors = SOURCE | {name: SOURCE[name] * np.float32(size * factor)}
        write_gguf(model, gguf_tensors(tensors), format)
        assert findings(write_folder(tmp_path / "small", tensors), model) == expected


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
    tensors["blk.2.ffn_up.weight"] = gaussian(tensors.pop(UP).shape, 1)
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


def test_what_is_meant_depends_on_the_architecture(tmp_path, model):
    rotary = [f"blk.{layer}.attn_{role}.weight" for layer in (0, 1) for role in "kq"]
    plain = gguf_tensors(SOURCE, permutes=False)
    qwen = write_folder(tmp_path / "qwen", SOURCE, CONFIG | {"model_type": "qwen2"})
    assert findings(qwen, write_gguf(model, plain, architecture="qwen2")) == {}
    write_gguf(model, gguf_tensors(SOURCE), architecture="qwen2")
    assert findings(qwen, model) == dict.fromkeys(rotary, "fault permuted")
    gemma = write_folder(tmp_path / "gemma", SOURCE, CONFIG | {"model_type": "gemma"})
    gemma = write_folder(gemma, SOURCE | {"lm_head.weight": plain[EMBEDDING]}, CONFIG | {"model_type": "gemma"})
    del plain[HEAD]  # llama.cpp's Gemma has no head of its own
    norms = {name: values + 1 for name, values in plain.items() if "norm" in name}
    assert findings(gemma, write_gguf(model, plain | norms, architecture="gemma")) == {}
    assert findings(gemma, write_gguf(model, plain, architecture="gemma")) == dict.fromkeys(norms, "fault same")
    assert report_of(gemma, write_gguf(model, plain))["outcome"] == "incomplete"


def test_without_a_head_count_a_permutation_is_not_judged(tmp_path, model):
    bare = write_folder(tmp_path / "bare", SOURCE, {}) / "model.safetensors"
    assert set(findings(bare, write_gguf(model, gguf_tensors(SOURCE))).values()) == {"unjudged permuted"}
    counts = {"llama.attention.head_count": HEADS, "llama.attention.head_count_kv": KV_HEADS}
    assert findings(bare, write_gguf(model, gguf_tensors(SOURCE) | {Q: RAW_Q}, keys=counts)) == {Q: "fault same"}


def test_a_shift_that_is_undone_has_lost_the_digits_of_small_weights(tmp_path, model):
    tensors = {name: values.copy() for name, values in SOURCE.items() if name != "lm_head.weight"}
    tensors["model.norm.weight"][3] = 2.0**-30
    gemma = write_folder(tmp_path / "gemma", tensors, CONFIG | {"model_type": "gemma"})
    shifted = {name: values + ("norm" in name) for name, values in gguf_tensors(tensors, permutes=False).items()}
    assert findings(write_gguf(model, shifted, "BF16", "gemma"), gemma) == {}


def test_gguf_as_the_source(source, tmp_path, model):
    exact = write_gguf(tmp_path / "exact.gguf", gguf_tensors(SOURCE), "BF16")
    assert findings(exact, source) == {}
    assert findings(exact, write_gguf(model, gguf_tensors(SOURCE))) == {}
    for format in ("Q4_0", "Q8_0"):
        assert set(findings(write_gguf(model, gguf_tensors(SOURCE), format), exact).values()) == {"unjudged finer"}
    assert findings(exact, write_gguf(model, gguf_tensors(SOURCE) | {Q: RAW_Q})) == {Q: "fault permuted"}


@pytest.mark.parametrize("name", ["blk.1.ffn_pu.weight", "model.layers.1.mlp.up_proj.weight", "t17"])
def test_a_name_that_the_loader_would_not_find_is_a_fault(source, model, name):
    tensors = gguf_tensors(SOURCE)
    tensors[name] = tensors.pop(UP)
    (row,) = wrong_rows(source, write_gguf(model, tensors))
    assert (row["label"], row["status"], row["relation"]) == (name, "fault", "misnamed")
    assert row["other"] == "model.layers.1.mlp.up_proj.weight"


def test_a_folders_names_may_change_their_prefix_but_only_all_together(source, tmp_path):
    wrapped = {f"language_model.{name}": values for name, values in SOURCE.items()}
    assert findings(source, write_folder(tmp_path / "out", wrapped)) == {}
    stray = "model.layers.1.mlp.up_proj.weight"
    wrapped[stray] = wrapped.pop(f"language_model.{stray}")
    assert findings(source, write_folder(tmp_path / "out", wrapped)) == {stray: "fault misnamed"}
    compiled = {f"_orig_mod.{name}": values for name, values in SOURCE.items()}
    assert findings(source, write_folder(tmp_path / "out", compiled)) == dict.fromkeys(compiled, "fault misnamed")
    assert findings(source, write_folder(tmp_path / "out", compiled, {})) == dict.fromkeys(
        compiled, "unjudged misnamed"
    )


def test_a_sample_finds_a_tensors_fault_and_says_what_it_left(source, model):
    write_gguf(model, gguf_tensors(SOURCE))
    report = report_of(source, model, "--sample")
    assert report["outcome"] == "holds"
    assert report["values"] == sum(values.size for values in SOURCE.values()) > 20 * report["values_read"]
    assert f"did not read {report['values'] - report['values_read']:,} of" in run(source, model, "--sample").stdout
    write_gguf(model, gguf_tensors(SOURCE) | {K: permuted(RAW_K, HEADS), Q: RAW_Q})
    assert findings(source, model, "--sample") == {K: "fault permuted", Q: "fault same"}
