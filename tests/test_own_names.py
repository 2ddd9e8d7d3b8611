"""An engine's names and type ids win over built-in ones that came later."""

import json

import numpy as np
import pytest

from bundle_tools import PLANAR, built, bundle, copy_example
from checkpoint_files import audit, cli, run_subject, write_gguf
from contract_fixtures import PackedWeight, load_contract
from kit_copy import KitCopy
from recording import FIRST_RELEASE

THREE_BITS = json.loads(PLANAR.read_bytes())["formats"]["Q3_P"]  # 32 elements in 14 bytes


def engine(folder, **sections):
    document = {"schema_version": 1, "name": "e", "version": "1.0.0", "extends": ">=1.0,<2", **sections}
    (folder / "engine.json").write_text(json.dumps(document))
    return folder / "engine.json"


def model(folder, type_id, shape, size):
    data = np.random.default_rng(0).integers(1, 256, size, np.uint8)
    tensors = {"w": (type_id, shape, data), "norm": (0, (256,), np.ones(1024, np.uint8))}
    return write_gguf(folder / "model.gguf", tensors), data


@pytest.mark.slow
def test_a_later_release_with_the_engines_names_leaves_it_alone(tmp_path):
    kit = KitCopy(tmp_path / "kit")
    with kit.editing_contract() as contract:
        contract["version"] = "1.99.0"
        contract["formats"]["Q3_P"] = contract["formats"]["Q4_0"] | {"ggml_type": 999}
        contract["layouts"]["PLANAR"] = {"rows": 2}
        contract["layouts"]["GGML_4X4"]["formats"]["Q3_P"] = [{"field": "d"}, {"field": "qs", "by": 4}]
    project = copy_example("planar", tmp_path / "planar")
    assert kit.pytest(project, "--layout-bundle", FIRST_RELEASE / "engine-bundle.zip")[0] == 0
    status, output = kit.cli("bundle", "check", "--contract", PLANAR, "--releases", FIRST_RELEASE / "engine-releases")
    assert status == 0 and "nothing changed" in output
    status, output = kit.cli("explain", "Q3_P", "--contract", PLANAR)
    assert status == 0 and "14 bytes" in output and "GGML_4X4" not in output

    # Each converted file is read only with the PLANAR that it was written in.
    original = FIRST_RELEASE / "model.gguf"
    for name, writer, reader in (("own.gguf", PLANAR, "contract-fixtures"), ("new.gguf", "contract-fixtures", PLANAR)):
        assert kit.cli("relayout", original, name, "--layout", "PLANAR", "--contract", writer)[0] == 0
        status, output = kit.cli("relayout", name, "back.gguf", "--layout", "ROW_MAJOR", "--contract", reader)
        assert status == 2 and "with --contract" in output


def test_an_engine_keeps_its_own_q2_0(tmp_path):
    path = engine(tmp_path, formats={"q2_0": THREE_BITS})
    assert load_contract(path).format("Q2_0").bytes == 14 != load_contract().format("Q2_0").bytes
    assert bundle("verify", built(tmp_path / "own.zip", path, ()))[0] == 0
    top = f"engine = {{path = 'engine.json'}}\nbundle = '{built(tmp_path / 'theirs.zip', None, ('Q2_0',))}'"
    verdicts = run_subject(tmp_path, "decode", print, ["Q2_0"], keys='layout = "ROW_MAJOR"', top=top, only="narrow")
    assert all("holds no Q2_0" in verdict.message for verdict in verdicts.values())


@pytest.mark.slow
def test_an_engine_that_speaks_of_every_format_needs_no_bump_for_a_new_one(tmp_path):
    kit, path = KitCopy(tmp_path / "kit"), engine(tmp_path, layouts={"PAIRS": {"rows": 2}})
    formats = load_contract().document["formats"]
    for command, names in (("release", ["Q8_0"]), ("check", ["Q8_0", "Q2_0"])):
        with kit.editing_contract() as contract:
            contract["formats"] = {name: formats[name] for name in names}
            contract["layouts"] = {name: each for name, each in contract["layouts"].items() if "formats" not in each}
        status, output = kit.cli("bundle", command, "--contract", path)
        assert status == 0
    assert "cases of Q2_0" in output and "no bump is required" in output


def test_an_engines_type_id_wins_and_every_byte_is_moved(tmp_path):
    path = engine(tmp_path, formats={"OWN": THREE_BITS | {"ggml_type": 42}})
    original, data = model(tmp_path, 42, (8, 128), 448)
    assert (
        cli("relayout", original, tmp_path / "out.gguf", "--layout", "INPUT_BLOCK_MAJOR", "--contract", path).exit_code
        == 0
    )
    assert data.reshape(8, 4, 14).swapaxes(0, 1).tobytes() in (tmp_path / "out.gguf").read_bytes()
    assert audit(original, tmp_path / "out.gguf", "--contract", path)[1]["w"]["type"] == "OWN"


@pytest.mark.parametrize(
    ("type_id", "shape", "size", "engines_id"),
    [
        (42, (8, 128), 448, None),
        (42, (1, 64), 28, None),
        (42, (8, 128), 160, None),
        (41, (8, 128), 448, None),
        (41, (1, 128), 28, 41),
        (42, (1, 64), 30, 42),
    ],
    ids=["larger", "within the padding", "smaller", "a first id", "a shared id", "not the engine's either"],
)
def test_a_tensor_that_is_not_what_its_id_says_is_kept_whole_and_unchecked(tmp_path, type_id, shape, size, engines_id):
    original, data = model(tmp_path, type_id, shape, size)
    options = (
        ["--contract", engine(tmp_path, formats={"OWN": THREE_BITS | {"ggml_type": engines_id}})] if engines_id else []
    )
    result = cli("relayout", original, tmp_path / "out.gguf", "--layout", "INPUT_BLOCK_MAJOR", *options)
    assert result.exit_code == 0 and "its id means another format" in result.output
    assert data.tobytes() in (tmp_path / "out.gguf").read_bytes()
    assert audit(original, tmp_path / "out.gguf", *options)[0] == 2


def test_a_q2_0_model_that_is_cut_short_is_refused(tmp_path):
    original, _ = model(tmp_path, 42, (8, 128), 288)
    original.write_bytes(original.read_bytes()[: -1024 - 100])
    result = cli("relayout", original, tmp_path / "out.gguf", "--layout", "INPUT_BLOCK_MAJOR")
    assert result.exit_code == 2 and "cut short" in result.output


def test_a_first_id_stays_built_in_even_for_a_format_with_a_later_name(tmp_path):
    path, (original, _) = (
        engine(tmp_path, formats={"Q2_0": THREE_BITS | {"ggml_type": 2}}),
        model(tmp_path, 2, (8, 64), 288),
    )
    assert audit(original, original, "--contract", path, layout="ROW_MAJOR")[1]["w"]["type"] == "Q4_0"


def test_an_engine_can_hand_its_copy_of_a_format_over_to_the_built_in_one(tmp_path):
    own = load_contract().document["formats"]["Q2_0"]
    own = own | {"codes": {key: value for key, value in own["codes"].items() if key != "optional"}}
    interfaces = {"decode": {"role": "decode", "formats": ["Q2_0"], "layout": "ROW_MAJOR"}}
    options = ("--releases", tmp_path / "releases", "--contract")
    assert bundle("release", *options, engine(tmp_path, formats={"Q2_0": own}, interfaces=interfaces))[0] == 0
    assert bundle("check", *options, engine(tmp_path, interfaces=interfaces))[0] == 0


@pytest.mark.parametrize("tiles", [{"Q8_0": "d qs"}, {"Q8_0": "d qs", "Q4_0": "qs d"}])
def test_a_layout_of_every_format_is_held_to_those_that_its_record_leaves_out(tmp_path, tiles):
    interfaces = {"decode": {"role": "decode", "formats": ["Q8_0"], "layout": "SOA"}}
    options, layout = ("--releases", tmp_path / "releases", "--contract"), {"rows": 1, "planar": True}
    assert bundle("release", *options, engine(tmp_path, layouts={"SOA": layout}, interfaces=interfaces))[0] == 0
    layout["formats"] = {name: [{"field": field} for field in fields.split()] for name, fields in tiles.items()}
    status, output = bundle("check", *options, engine(tmp_path, layouts={"SOA": layout}, interfaces=interfaces))
    assert status == 1 and "major  the layout SOA" in output


def test_real_q2_0_is_moved(tmp_path):
    original, data = model(tmp_path, 42, (5, 192), 270)
    assert cli("relayout", original, tmp_path / "out.gguf", "--layout", "INPUT_BLOCK_MAJOR").exit_code == 0
    moved = data.reshape(5, 3, 18).swapaxes(0, 1).tobytes()
    assert moved in (tmp_path / "out.gguf").read_bytes()
    assert PackedWeight("Q2_0", "ROW_MAJOR", (5, 192), data).to_layout("INPUT_BLOCK_MAJOR").data.tobytes() == moved


def test_an_engine_keeps_its_own_names_for_activations(tmp_path):
    own = {"like": "INT8_CHANNEL", "options": {"TENSOR": {"tensors": {"weight": {"dtype": "uint8"}}}}}
    path = engine(
        tmp_path,
        formats={"Q8_1": THREE_BITS, "FP8_G128": THREE_BITS},
        families={"INT8": own},
        layouts={"SCALES_TRANSPOSED": {"rows": 2}},
    )
    contract = load_contract(path)
    assert contract.format("Q8_1").bytes == contract.format("FP8_G128").bytes == 14
    assert {"Q8_1", "Q8_K"} & set(contract.weight_formats) == {"Q8_1"}
    assert contract.format("INT8_TENSOR").rules[0].dtype == "uint8"
    assert contract.format("INT8_CHANNEL").rules[0].dtype == "int8"
    assert contract.layout("SCALES_TRANSPOSED").rows == 2
    assert not contract.layout("AITER_16X16").holds(contract.format("INT8"))
