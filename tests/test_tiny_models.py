"""Tiny models themselves: their cases, files and weights, and what their bounds assume."""

import hashlib
import json

import gguf
import numpy as np
import pytest

from checkpoint_files import cli
from contract_fixtures.spec.schema import SCHEMAS
from contract_fixtures.tiny_models.architectures import ARCHITECTURES, PROJECTIONS, Slot
from contract_fixtures.tiny_models.bounds import PROMPT, Declared, Golden, least_loss
from contract_fixtures.tiny_models.folders import config
from contract_fixtures.tiny_models.methods import has_container
from contract_fixtures.tiny_models.plan import files_of, write_model
from contract_fixtures.tiny_models.reference import RoundingPlaces, logits
from model_tools import CONTRACT, LLAMA, SLOW, goldens, tiny

IN_CONTAINERS = [it for it in (*CONTRACT.formats, *CONTRACT.tensor_examples) if has_container(CONTRACT.format(it))]


@pytest.mark.parametrize(
    ("format", "keys", "kinds"),
    [
        ("Q4_0", {"formats": ["Q4_0", "Q6_K"]}, "excluded mixed"),
        ("Q4_0", {"container": "safetensors"}, ""),
        ("GPTQ_B4_G128", {"formats": ["GPTQ_B4_G128", "GPTQ_B8_G128"]}, "excluded"),
        ("FP8_TENSOR", {}, "excluded own-scales"),
        (
            "CT_NVFP4",
            {"activations": "CT_NVFP4", "kv_cache": "FP8_TENSOR"},
            "excluded own-scales input-scales kv-scales",
        ),
    ],
)
def test_a_format_gets_the_cases_that_its_checkpoints_have(format, keys, kinds):
    found = {name.partition("/")[0] for name in goldens(format, **keys)}
    assert found == {"prompt", "token", "prefill", "tied", "shards", *kinds.split()}


def test_a_models_bytes_follow_from_its_name():
    assert hashlib.sha256(files_of(tiny("Q4_K", "qwen2"))["model.gguf"]).hexdigest()[:16] == "345ccd72b57f2bb8"


def test_split_and_mixed_files_are_what_they_say(tmp_path):
    first = write_model(tiny("Q4_K", files=3, partner=CONTRACT.format("Q6_K")), tmp_path)
    readers = [gguf.GGUFReader(path) for path in sorted(tmp_path.iterdir())]
    types = {tensor.name: tensor.tensor_type.name for reader in readers for tensor in reader.tensors}
    assert first.name == "model-00001-of-00003.gguf"
    assert [reader.fields["split.no"].contents() for reader in readers] == [0, 1, 2]
    assert [types[f"blk.{name}.weight"] for name in ("0.attn_q", "0.attn_v", "1.attn_q")] == ["Q4_K", "Q6_K", "Q6_K"]


@pytest.mark.parametrize("format", ["Q4_K", "AWQ_B4_G512", "FP8_BLOCK128"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_rows_have_three_blocks_and_only_q_and_o_are_square(format, architecture):
    model = tiny(format, architecture)
    matrices = {slot: shape for slot, shape in model.shapes.items() if slot.kind in PROJECTIONS}
    assert min(in_ // model.format.unit for _, in_ in matrices.values()) >= 3
    assert {slot.kind for slot, (out, in_) in matrices.items() if out == in_} <= {"q", "o"}


@pytest.mark.parametrize("format", IN_CONTAINERS)
def test_weights_have_their_size_in_every_format(format):
    values = tiny(format).stored(Slot("k", 0)).values * 768**0.5
    assert 0.85 < values.std() < 1.4 and abs(values.mean()) < 0.1


@pytest.mark.parametrize(
    ("format", "keys"),
    [
        ("MODELOPT_NVFP4", {"kv_cache": "FP8_TENSOR"}),
        pytest.param("CT_NVFP4", {"activations": "CT_NVFP4", "kv_cache": "FP8_TENSOR"}, marks=SLOW),
        pytest.param("CT_B4_G128", {"formats": ["CT_B4_G128", "FP8_CHANNEL"]}, marks=SLOW),
        pytest.param("MLX_B4_G64", {"formats": ["MLX_B4_G64", "MLX_B8_G32"]}, marks=SLOW),
        *(pytest.param(format, {}, marks=SLOW) for format in IN_CONTAINERS if format not in CONTRACT.formats),
        pytest.param("Q4_K", {}, marks=SLOW),
    ],
)
def test_inspect_finds_no_fault_in_a_tiny_model(tmp_path, format, keys):
    for name, golden in goldens(format, **LLAMA, **keys).items():
        if name.startswith(("excluded", "mixed", "kv-scales", "input-scales")):
            (tmp_path / name).mkdir(parents=True)
            result = cli("inspect", write_model(golden.model, tmp_path / name))
            assert result.exit_code == 0, f"{name}: {result.output}"


def test_a_config_asks_for_the_activations_that_a_subject_declares():
    def asked(**fields):
        return config(tiny("FP8_CHANNEL", **fields))["quantization_config"]["config_groups"]["group_0"]

    by_token = asked(x_format=CONTRACT.format("FP8_CHANNEL"))["input_activations"]
    assert (by_token["strategy"], by_token["dynamic"]) == ("token", True)
    assert asked()["input_activations"] is asked(x_format=CONTRACT.format("Q8_0"))["input_activations"] is None


def test_the_config_schema_lists_the_architectures():
    keys = json.loads((SCHEMAS / "config.schema.json").read_bytes())["$defs"]["subject"]["properties"]
    assert keys["architectures"]["items"]["enum"] == list(ARCHITECTURES)


@pytest.mark.parametrize(
    ("format", "keys"),
    [
        ("Q4_0", {"level": "quick"}),
        *(pytest.param(format, {}, marks=SLOW) for format in ("Q2_K", "MXFP4", "GPTQ_B2_CHANNEL", "BNB_FP4_G64")),
        pytest.param("Q4_0", {"container": "safetensors"}, marks=SLOW),
        pytest.param("FP8_TENSOR", {"activations": "FP8_TENSOR", "kv_cache": "FP8_TENSOR"}, marks=SLOW),
    ],
)
def test_every_tensor_matters_as_much_as_the_bounds_assume(format, keys):
    for name, golden in goldens(format, **keys).items():
        if golden.length <= PROMPT and golden.model.files == 1:
            for slot in (*golden.model.shapes, *golden.model.limits):
                loss = golden.loss(slot).whole
                assert loss > least_loss(slot) or (golden.length == 1 and loss < 1e-5), (name, slot, loss)


@pytest.mark.parametrize("format", ["Q4_0", *(pytest.param(format, marks=SLOW) for format in IN_CONTAINERS)])
def test_no_choice_of_experts_is_close(format):
    gaps = []

    class Watching(RoundingPlaces):
        def products(self, y, terms):
            if y.shape[1] == ARCHITECTURES["qwen3_moe"].experts:
                gaps.append(np.diff(np.sort(y))[:, 1].min() / y.std())
            return y

    golden = Golden(tiny(format, "qwen3_moe"), 136, Declared())
    logits(golden.network(), golden.tokens, Watching())
    assert len(gaps) == 2 and min(gaps) > 0.4
