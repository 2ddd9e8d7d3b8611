"""The summary fits a terminal, and still says what failed and what was left out."""

import json
from pathlib import Path

import pytest

from child_projects import write_config
from contract_fixtures.spec.schema import check_schema
from layout_conformance.config.load import parse_config

ADAPTER = """
import gguf
import pytest

def right(weight): return gguf.dequantize(weight.data, gguf.GGMLQuantizationType[weight.format]).reshape(weight.shape)
def negated(weight): return -right(weight) if weight.format == "Q5_1" else right(weight)
def skips(weight): pytest.skip("there is no GPU in this machine")
"""
FORMATS = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]
LONG_NAME = "dequantize_row_with_vulkans_cooperative_matrices"


def decoder(function="right", **keys):
    return {"role": "decode", "python": f"decoders:{function}", "formats": FORMATS, "layout": "ROW_MAJOR", **keys}


@pytest.fixture
def summary(pytester, monkeypatch):
    """Runs one case of each format, and returns the summary's lines but for the one with the config's path."""
    import gguf  # noqa: F401 - pytester unloads what a run imports, and NumPy minds

    import layout_conformance.collection  # noqa: F401

    def run(subjects, *options):
        monkeypatch.setenv("COLUMNS", "80")
        pytester.makepyfile(decoders=ADAPTER)
        write_config(pytester.path, **subjects)
        result = pytester.runpytest("-p", "no:hypothesispytest", "--layout-conformance", "-k", "narrow", *options)
        lines = result.stdout.str().partition(" layout conformance =")[2].splitlines()[1:-1]
        return [line for line in lines if not line.startswith("config ")]

    return run


def test_twelve_subjects_fit_a_terminal(summary):
    subjects = {f"dequantize_row_variant_{number}": decoder(max_work=100_000 + number) for number in range(10)}
    subjects["dequantize_row_negated"] = decoder("negated")
    subjects[LONG_NAME] = decoder("skips")
    lines = summary(subjects)
    assert max(map(len, lines)) <= 80 and len(lines) <= 36, "\n".join(lines)
    assert lines[9:14] == [
        "dequantize_row_variant_9   ok (5): 5 formats",
        "dequantize_row_negated     ok (4): Q4_0, Q4_1, Q5_0, Q8_0",
        "                           constant-factor (1/1): Q5_1",
        LONG_NAME,
        "                           5 skipped: 5 formats",
    ]
    assert "and 7 more such lines (see -vv)" in lines


def test_nothing_is_cut_short_under_vv(summary):
    subjects = {f"dequantize_row_variant_{number}": decoder(max_work=100_000 + number) for number in range(5)}
    lines = summary(subjects, "-vv")
    assert lines[0] == f"dequantize_row_variant_0   ok (5): {', '.join(FORMATS)}"
    assert sum(line.startswith("left out by `max_work") for line in lines) == 5


def test_a_table_is_shown_unless_it_has_many_formats(summary):
    assert summary({"few": decoder()})[:2] == ["       few", "Q4_0   ok (1)"]
    assert summary({"many": decoder("skips", formats="all")})[0] == "many   28 skipped: 28 formats"


def test_all_says_which_sizes_it_left_out(summary, pytester):
    reports = [f"--layout-report=r.{suffix}" for suffix in ("json", "html", "md")]
    lines = summary({"marlin": decoder("skips", formats="all", layout="MARLIN")}, *reports)
    said = 'left out by `formats = "all"` for marlin: B8 G32 G64 BF16 CHANNEL F32 SYM, each in some of 4 families'
    assert said in " ".join(" ".join(lines).split())
    report = json.loads((pytester.path / "r.json").read_bytes())
    check_schema(report, "report", "r.json")
    assert report["left_out_of_all"]["marlin"]["AWQ"] == ["G32", "G64", "CHANNEL", "SYM", "BF16", "F32"]
    for name in ("r.html", "r.md"):
        assert "AWQ with G32, G64, CHANNEL" in " ".join((pytester.path / name).read_text(encoding="utf-8").split())


def left_out_of_all(folder, engine=None, **keys):
    table = {"subjects": {"it": decoder(**keys)}} | ({"engine": engine} if engine else {})
    return parse_config(table, Path(folder, "layout-conformance.toml"), "config").subjects["it"].left_out_of_all


@pytest.mark.parametrize(("formats", "layout"), [("all", "ROW_MAJOR"), (["AWQ_B4_G128"], "MARLIN")])
def test_blocks_and_listed_formats_leave_no_size_out(tmp_path, formats, layout):
    assert left_out_of_all(tmp_path, formats=formats, layout=layout) == {}


def test_a_family_is_named_even_if_the_layout_holds_none_of_its_examples(tmp_path):
    operands = {"scale": {"shape": ["O * up(I, G)"], "order": "c r"}}
    layout = {"families": ["NBITS", "AWQ"], "groups": [32], "operands": operands}
    contract = {"schema_version": 1, "name": "engine", "version": "1.0.0", "extends": ">=1.2,<2"}
    (tmp_path / "contract.json").write_text(json.dumps(contract | {"tensor_layouts": {"ONLY_32": layout}}))
    assert left_out_of_all(tmp_path, {"path": "contract.json"}, formats="all", layout="ONLY_32")["AWQ"] == ["G32"]
