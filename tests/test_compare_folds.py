"""`compare` where factors were moved between neighbours, as AWQ and SmoothQuant move them, or weights were rotated."""

import numpy as np
import pytest

from compare_models import (
    CONFIG,
    HEADS,
    INNER,
    KV_HEADS,
    WIDTH,
    findings,
    gaussian,
    report_of,
    source_tensors,
    write_folder,
)
from contract_fixtures.spec.families import merged
from test_compare_formats import AWQ, GPTQ, awq, gptq, with_feedback

SOURCE = source_tensors()
LAYER = "model.layers.1"
HEAD = WIDTH // HEADS
SETTINGS = CONFIG | {"head_dim": HEAD}
# What gives the factors, the matrices that read it, and how many there are.
FOLDS = {
    "attention": ("input_layernorm", ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], WIDTH),
    "feed-forward": ("post_attention_layernorm", ["mlp.gate_proj", "mlp.up_proj"], WIDTH),
    "values": ("self_attn.v_proj", ["self_attn.o_proj"], KV_HEADS * HEAD),
    "gated": ("mlp.up_proj", ["mlp.down_proj"], INNER),
}


def folded(spread, wrong=None, powers=(1, 1), shift=0):
    """In the fold that is `wrong`, the giver and the last reader have these powers of its factors."""
    tensors = {name: values.copy() for name, values in SOURCE.items()}
    for seed, (fold, (giver, readers, size)) in enumerate(FOLDS.items()):
        factors = np.exp(np.random.default_rng(seed).uniform(-spread, spread, size)).astype("f")
        given, taken = powers if fold == wrong else (1, 1)
        values = tensors[f"{LAYER}.{giver}.weight"]
        if values.ndim == 1:
            values[:] = (values + shift) / factors**given - shift
        else:
            values /= factors[:, None] ** given
        if fold == "values":
            factors = factors.reshape(KV_HEADS, HEAD).repeat(HEADS // KV_HEADS, axis=0).reshape(-1)
        for reader in readers:
            tensors[f"{LAYER}.{reader}.weight"] *= factors ** (taken if reader == readers[-1] else 1)
    return tensors


ONE_LAYER = {"quantization_config": {"modules_to_not_convert": ["layers.0"]}}
QUANTIZERS = {
    "AWQ": (awq, merged(AWQ, ONE_LAYER)),
    "GPTQ": (lambda values: gptq(values, rounding=with_feedback), merged(GPTQ, ONE_LAYER)),
    "floats": (lambda values: {"weight": values}, {}),
}


@pytest.fixture
def paths(tmp_path):
    def write(tensors, quantizer="AWQ", source=SOURCE, config=SETTINGS):
        pack, declared = QUANTIZERS[quantizer]
        for module in [name.removesuffix(".weight") for name in tensors if LAYER in name and "_proj" in name]:
            tensors |= {f"{module}.{key}": array for key, array in pack(tensors.pop(f"{module}.weight")).items()}
        return write_folder(tmp_path / "source", source, config), write_folder(
            tmp_path / "out", tensors, declared | config
        )

    return write


@pytest.mark.parametrize("quantizer", QUANTIZERS)
@pytest.mark.parametrize("spread", [1, 0.05], ids=["plain to see", "smaller than the rounding"])
def test_right_folds_hold(paths, quantizer, spread):
    report = report_of(*paths(folded(spread), quantizer))
    assert report["outcome"] == "holds"
    assert sum(row["relation"] == "folded" for row in report["tensors"]) == 9


@pytest.mark.parametrize("quantizer", QUANTIZERS)
@pytest.mark.parametrize("powers", [(1, 2), (1, 0), (0, 1), (-1, 1)], ids=["twice", "unread", "not given", "inverted"])
@pytest.mark.parametrize("fold", FOLDS)
def test_a_wrong_fold_is_a_fault(paths, fold, powers, quantizer):
    assert report_of(*paths(folded(0.4, fold, powers), quantizer))["outcome"] == "violation"


def test_a_fold_hides_no_other_fault(paths):
    tensors = folded(1)
    tensors[f"{LAYER}.mlp.up_proj.weight"][5] *= 1.5
    tensors[f"{LAYER}.self_attn.q_proj.weight"][9, :64] *= -1
    expected = {"mlp.down_proj": "fault wrong-columns", "self_attn.q_proj": "fault wrong-blocks"}
    assert findings(*paths(tensors)) == {f"{LAYER}.{name}.weight": finding for name, finding in expected.items()}


def test_a_norm_that_is_stored_less_one(paths):
    gemma = SETTINGS | {"model_type": "gemma"}
    assert findings(*paths(folded(0.5, shift=1), config=gemma)) == {}
    assert report_of(*paths(folded(0.5), config=gemma))["outcome"] == "violation"


def test_a_fold_is_not_judged_where_something_unknown_may_read_the_norm(paths):
    assert set(findings(*paths(folded(1), config=SETTINGS | {"model_type": "novel"})).values()) == {"unjudged folded"}
    further = {f"{LAYER}.side_path.weight": gaussian((64, WIDTH), 1)}
    assert set(findings(*paths(folded(1) | further, source=SOURCE | further)).values()) == {"unjudged folded"}


def renamed(tensors):
    return {
        name.replace("layernorm", "gain").replace("self_attn", "mixer").replace("mlp", "rest"): each
        for name, each in tensors.items()
    }


@pytest.mark.parametrize("shift", [0, 1])
def test_folds_under_unknown_names_are_no_faults_unless_they_are_wrong(paths, shift):
    novel = SETTINGS | {"model_type": "novel"}
    right = paths(renamed(folded(0.5, shift=shift)), source=renamed(SOURCE), config=novel)
    assert list(findings(*right).values()) == ["unjudged folded"] * 9
    wrong = paths(renamed(folded(0.5, "gated", (1, 2), shift)), source=renamed(SOURCE), config=novel)
    assert report_of(*wrong)["outcome"] == "violation"


def test_a_feed_forwards_norm_may_be_named_for_the_attention(paths):
    assert findings(*paths(folded(0.5), config=SETTINGS | {"model_type": "seed_oss"})) == {}


def test_a_rotation_is_a_fault_unless_it_is_declared(paths):
    name = f"{LAYER}.mlp.up_proj.weight"
    rotated = SOURCE[name] @ np.linalg.qr(gaussian((WIDTH, WIDTH), 1))[0]
    assert findings(*paths(SOURCE | {name: rotated})) == {name: "fault differs"}
    source, converted = paths(SOURCE | {name: rotated})
    config = converted / "config.json"
    config.write_text(config.read_text().replace('"bits"', '"transform_config": {"config_groups": {}}, "bits"'))
    assert findings(source, converted) == {name: "unjudged rotated"}
