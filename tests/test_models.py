"""The role `model`: its verdicts, the diagnosis, and every way to reach them."""

import json
import runpy
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from checkpoint_files import cli
from layout_conformance import testing
from layout_conformance.config.load import load_config
from layout_conformance.errors import ConfigError
from layout_conformance.reports.reproduction import write_reproduction
from layout_conformance.running.runner import Suite
from layout_conformance.selftest import model_engine
from model_tools import CONTRACT, LLAMA, SLOW, goldens
from own_suites import suite_of

ROOT = Path(__file__).parents[1]
UP = "model.layers.1.mlp.up_proj.weight"
LINE_ENGINE = """
import sys, numpy as np
from layout_conformance.selftest.model_engine import logits
for header in sys.stdin:
    sequence, operation, _, _, words, _, count = header.split()[:7]
    payload, result = bytes.fromhex(sys.stdin.readline()), "1 1.3.0"
    if operation == "model":
        found = logits(payload[4 * int(count):].decode(), np.frombuffer(payload, "<i4", int(count)))
        result = found.reshape(int(count), int(words)).astype("<f4").tobytes().hex()
    print("@layout-reply", sequence, "ok", result, flush=True)
"""


def changed(change):
    def engine(path, tokens):
        model = model_engine.load(path)
        change(model)
        return model_engine.run(model, tokens)

    return engine


def with_tensor(key, change):
    return changed(lambda model: model.tensors.update({key: change(model.tensors[key])}))


def verdict_of(engine, case="prompt/llama", format="Q8_0", **keys):
    suite = suite_of("model", engine, format, **keys)
    with np.errstate(all="ignore"):
        return suite.run(next(each for each in suite.cases if each.name.startswith(case)))


@pytest.mark.parametrize(
    ("format", "keys"),
    [("Q4_K", {"formats": ["Q4_K", "Q5_0"]}), ("FP8_TENSOR", {**LLAMA, "kv_cache": "FP8_TENSOR"})],
)
def test_an_independent_engine_passes_every_case(format, keys):
    suite = suite_of("model", model_engine.logits, format, **keys)
    assert {suite.run(case).outcome for case in suite.cases if case.format == format} == {"passed"}


def with_cache_in(format, monkeypatch):
    """Makes the engine round its keys and values with gguf's quantizer."""
    kind = gguf.GGMLQuantizationType[format]
    linear = model_engine._linear

    def rounding(model, module, x):
        y = linear(model, module, x)
        return gguf.dequantize(gguf.quantize(y, kind), kind) if module.endswith(("k_proj", "v_proj")) else y

    monkeypatch.setattr(model_engine, "_linear", rounding)


def test_a_rounding_passes_only_where_it_is_declared(monkeypatch):
    with_cache_in("Q8_0", monkeypatch)
    undeclared = verdict_of(model_engine.logits).diagnosis
    assert undeclared.fault == "undeclared-rounding" and 'kv_cache = "Q8_0"' in undeclared.message
    assert 0.3 < verdict_of(model_engine.logits, kv_cache="Q8_0").share < 1


def test_a_four_bit_cache_passes_and_hides_no_tensor(monkeypatch):
    with_cache_in("Q4_0", monkeypatch)
    assert verdict_of(model_engine.logits, "prompt/qwen2", kv_cache="Q4_0").outcome == "passed"
    without_a_bias = changed(lambda model: model.tensors.pop("model.layers.1.self_attn.q_proj.bias"))
    assert verdict_of(without_a_bias, "prompt/qwen2", kv_cache="Q4_0").diagnosis.details["tensors"] == [
        "blk.1.attn_q.bias"
    ]


def test_a_tensor_that_the_whole_model_hides_is_checked_with_its_branch_alone():
    golden = goldens("Q8_0", activations="CT_NVFP4")["prompt/qwen2/t24"]
    slot = next(
        slot
        for slot in golden.model.shapes
        if slot.kind.endswith("bias") and golden.loss(slot).share_of(golden.bound) < 1
    )
    engine = changed(lambda model: model.tensors.pop(slot.name))
    assert verdict_of(engine, "prompt/qwen2", activations="CT_NVFP4", diagnosis_calls=0).outcome == "failed"


def test_a_bound_that_would_hide_a_tensor_is_no_pass():
    verdict = verdict_of(model_engine.logits, kv_cache="TQ2_0")
    assert verdict.outcome == "skipped" and "would hide the loss of `blk." in verdict.message


@pytest.mark.slow
def test_a_wrong_answer_for_one_token_of_many_fails():
    def last_is_stale(path, tokens):
        found = model_engine.logits(path, tokens)
        found[128:129] *= 0.7
        return found

    verdict = verdict_of(last_is_stale, "prefill/llama", activations="Q8_K", precision="bf16")
    assert (
        "from token 128 on" in verdict.diagnosis.message and "gets prompt/llama/t24 right" in verdict.diagnosis.message
    )


@pytest.mark.slow
def test_a_converter_and_an_engine_are_checked_as_a_pair():
    def pair(order):
        def convert(model):
            for key, values in model.tensors.items():
                if values.ndim == 2:
                    kind = gguf.GGMLQuantizationType.Q4_0
                    rounded = gguf.dequantize(gguf.quantize(values.astype(np.float32), kind), kind)
                    model.tensors[key] = order(rounded) if key == UP else rounded

        return verdict_of(changed(convert), format="Q4_0", container="safetensors")

    assert pair(np.asarray).outcome == "passed"
    interleaved = pair(lambda rows: rows.reshape(-1, 2, 16).swapaxes(1, 2).reshape(rows.shape))
    assert interleaved.diagnosis.details["tensors"] == [UP]


@pytest.mark.parametrize(("incident", "fault"), [("relabelled", "wrong-layout"), ("moved-twice", "permuted-twice")])
def test_an_incident_in_one_tensor_is_named_with_its_tensor(incident, fault):
    pack = runpy.run_path(str(ROOT / "examples/incidents" / incident / "converter.py"))["pack"]
    linear = runpy.run_path(str(ROOT / "examples/incidents" / incident / "engine.py"))["linear"]

    def engine(path, tokens):
        model = model_engine.load(path)
        tensor = next(it for it in gguf.GGUFReader(path).tensors if it.name == "blk.1.ffn_up.weight")
        if tensor.tensor_type.name == "Q8_0":
            weight = SimpleNamespace(data=tensor.data.tobytes(), shape=model.tensors[UP].shape)
            weight.data = pack(weight)
            model.tensors[UP] = linear(weight, np.eye(weight.shape[1], dtype=np.float32)).T
        return model_engine.run(model, tokens)

    diagnosis = verdict_of(engine, activations="Q8_K").diagnosis
    assert (diagnosis.fault, diagnosis.details["tensors"]) == (fault, ["blk.1.ffn_up.weight"])
    assert "`convert` and `matmul`" in diagnosis.details["fix"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda rows: np.roll(rows, 3, axis=0), "so it misplaces them"),
        (lambda rows: np.pad(rows[:, :-32], ((0, 0), (0, 32))), "its later columns are zero"),
    ],
)
def test_a_change_that_is_not_known_is_still_traced_to_its_tensor(change, words):
    diagnosis = verdict_of(with_tensor(UP, change)).diagnosis
    assert (diagnosis.fault, diagnosis.details["tensors"]) == ("unknown", ["blk.1.ffn_up.weight"])
    assert words in diagnosis.message


@pytest.mark.slow
def test_one_expert_is_told_from_the_others():
    engine = with_tensor("model.layers.0.mlp.experts.2.up_proj.weight", np.zeros_like)
    assert verdict_of(engine, "prompt/qwen3_moe").diagnosis.details["tensors"] == ["blk.0.ffn_up_exps.weight[2]"]


def test_the_diagnosis_keeps_to_its_calls():
    calls = []
    engine = changed(lambda model: calls.append(model.tensors.update({UP: 0 * model.tensors[UP]})))
    assert verdict_of(engine, diagnosis_calls=2).diagnosis.details["stopped_by"] == "diagnosis_calls = 2"
    assert len(calls) == 3


def test_logits_of_the_last_token_alone_are_an_error_of_the_adapter():
    verdict = verdict_of(lambda path, tokens: np.zeros((1, 320)))
    assert verdict.outcome == "error" and "[24, 320]" in verdict.message


def test_nan_fails():
    assert verdict_of(lambda path, tokens: np.full((24, 320), np.nan), diagnosis_calls=0).outcome == "failed"


@pytest.mark.parametrize(
    ("format", "keys", "words"),
    [
        ("Q4_0", {"suite": 2}, "suite revision 2 has no model case"),
        ("Q4_0", {"suite": 1}, "suite revision 1 has no model case"),
        ("NBITS_B4_G32", {}, "no GGUF file or folder can hold"),
        ("Q4_0", {"architectures": ["qwen3moe"]}, "qwen3_moe"),
        ("Q4_0", {"kv_cache": "Q80"}, "kv_cache: .*did you mean 'Q8_0'"),
        ("Q4_0", {"kv_cache": "IQ2_XS"}, "has a codebook"),
        ("IQ2_XS", {"container": "safetensors"}, "has a codebook"),
        ("Q4_0", {"container": "onnx"}, "safetensors"),
        ("Q4_0", {"shapes": [[64, 64]]}, "its own sizes"),
        ("Q4_0", {"max_batch": 1}, "in pieces"),
        ("Q4_0", {"batches": [5000]}, "at most 2,048 tokens"),
    ],
)
def test_what_no_tiny_model_can_serve_is_refused(format, keys, words):
    with pytest.raises(ConfigError, match=words):
        suite_of("model", print, format, **keys)


def test_its_keys_are_for_no_other_role():
    with pytest.raises(ConfigError, match="only for the roles model"):
        suite_of("matmul", print, "Q4_0", kv_cache="Q8_0")


def test_batches_and_max_work_count_tokens():
    suite = suite_of("model", print, "Q4_0", **LLAMA, batches=[33], max_work=40 * 1024 * 768)
    assert "prefill/llama/t33" in [case.name for case in suite.cases]
    assert [each.case.name for each in suite.left_out] == ["prefill/llama/t136"]


def test_its_cases_run_in_a_projects_own_tests():
    (case,) = testing.cases("model", ["Q8_0"], level="quick", **LLAMA)
    case.check(model_engine.logits)
    with pytest.raises(AssertionError, match=r"ignored-setting: .* `rope\.freq_base`"):
        case.check(changed(lambda model: model.config.update(rope_theta=1e4)))


@pytest.mark.parametrize(
    "way",
    [
        {"command": [sys.executable, "-c", LINE_ENGINE]},
        {"python": "layout_conformance.selftest.model_engine:logits", "isolate": True},
    ],
    ids=["command", "isolate"],
)
def test_an_engine_may_be_a_child_process(tmp_path, way):
    keys = {"role": "model", "formats": ["Q8_0"], **LLAMA, **way}
    lines = ['level = "quick"', "[subjects.it]", *(f"{key} = {json.dumps(value)}" for key, value in keys.items())]
    (tmp_path / "config.toml").write_text("\n".join(lines))
    with closing(Suite(load_config(tmp_path / "config.toml"))) as suite:
        assert [suite.run(case).outcome for case in suite.cases] == ["passed"]


def test_a_reproduction_holds_the_model(tmp_path):
    suite = suite_of("model", lambda *given: -model_engine.logits(*given), "Q8_0", diagnosis_calls=0)
    case = suite.cases[0]
    saved = write_reproduction(tmp_path, case, suite.run(case), CONTRACT, 3) / "failure"
    found = model_engine.logits(str(saved / "model.gguf"), np.fromfile(saved / "tokens.bin", "<i4"))
    np.testing.assert_allclose(found.ravel(), np.fromfile(saved / "expected.bin", "<f4"), atol=1e-3)
    np.testing.assert_array_equal(-found.ravel(), np.fromfile(saved / "actual.bin", "<f4"))


def test_the_command_writes_cases_that_need_nothing_of_the_kit(tmp_path):
    options = ("--formats", "Q8_0,FP8_TENSOR", "--architectures", "qwen2", "--level", "quick", "--precision", "f16")
    assert cli("models", tmp_path, *options).exit_code == 0
    index = json.loads((tmp_path / "cases.json").read_bytes())
    assert [case["id"] for case in index["cases"]] == ["Q8_0/prompt/qwen2/t24", "FP8_TENSOR/prompt/qwen2/t24"]
    for case in index["cases"]:
        expected = np.fromfile(tmp_path / case["logits"], "<f4").reshape(-1, index["words"])
        found = model_engine.logits(str(tmp_path / case["model"]), np.array(case["tokens"])).astype(np.float16)
        errors = np.linalg.norm(found - expected, axis=1) / np.sqrt((expected**2).sum(axis=1).mean())
        assert np.sqrt((errors**2).mean()) < case["bounds"]["whole"] < 0.01 and errors.max() < case["bounds"]["token"]
    again = cli("models", tmp_path, *options)
    assert again.exit_code == 2 and "is not empty" in again.output


def test_the_command_leaves_out_a_case_that_proves_too_little(tmp_path):
    result = cli("models", tmp_path, "--formats=Q8_0", "--architectures=llama", "--level=quick", "--kv-cache=TQ2_0")
    index = json.loads((tmp_path / "cases.json").read_bytes())
    assert (result.exit_code, index["cases"], list(index["left_out"])) == (2, [], ["Q8_0/prompt/llama/t24"])


@pytest.mark.parametrize(
    ("lang", "tool", "outcome"),
    [
        ("python", sys.executable, "passed"),
        ("c", "cc", "failed"),
        pytest.param("java", "javac", "failed", marks=SLOW),
        pytest.param("rust", "cargo", "failed", marks=SLOW),
    ],
)
def test_init_writes_an_adapter_that_answers(tmp_path, need, lang, tool, outcome):
    need(tool)
    said = cli("init", tmp_path, "--model", "--lang", lang).output
    assert ("fails until" in said) == (outcome == "failed")
    with closing(Suite(load_config(tmp_path / "layout-conformance.toml"))) as suite:
        assert suite.run(suite.cases[0]).outcome == outcome
