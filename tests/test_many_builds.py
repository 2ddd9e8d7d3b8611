"""Known failures that name their fault, variants of a subject, formats that a build lacks, and the Markdown report."""

import json
import os
import tomllib

import pytest
from click.testing import CliRunner

from child_projects import line_subject, outcomes, run_cases, run_pytest, write_config
from contract_fixtures import load_contract
from layout_conformance.cli import main
from layout_conformance.config.load import load_config
from layout_conformance.errors import ConfigError

ADAPTER = """
import os
import numpy as np

def upload(weight, dtype="float32"):
    if weight.format not in ("F32", "F16"):
        raise NotImplementedError("needs AVX-512")
    return weight.data.view("<f4" if weight.format == "F32" else "<f2").reshape(weight.shape).astype(dtype)

def decode(values, factor=1):
    if os.environ.get("CRASH") == str(len(values)):
        os.abort()
    return values * factor * int(os.environ.get("SIGN", 1))

def same(weight):
    return weight.data
"""
DECODER = {
    "role": "decode",
    "python": "builds:decode",
    "prepare": "builds:upload",
    "formats": ["F16"],
    "layout": "ROW_MAJOR",
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "builds.py").write_text(ADAPTER)
    return tmp_path


def known(fault, cases="*"):
    return [{"cases": cases, "fault": fault, "reason": "bug 7"}]


def test_a_named_failure_excuses_that_fault_and_no_other(folder):
    doubling = {**DECODER, "keywords": {"factor": 2}}
    assert outcomes(
        run_cases(write_config(folder, s={**doubling, "xfail": known("constant-factor")}), "/shape/33")
    ) == {"xfailed"}
    verdicts = run_cases(write_config(folder, s={**doubling, "xfail": known("undeclared-rounding")}), "/shape/33")
    assert outcomes(verdicts) == {"failed"}
    assert all("lists this case under undeclared-rounding" in each.note for each in verdicts.values())


@pytest.mark.slow
def test_a_crash_can_be_known_but_a_missing_adapter_cannot(folder):
    write_config(folder, s={**DECODER, "isolate": True, "env": {"CRASH": "33"}, "xfail": known("error", "*/33x*")})
    done, cases = run_pytest(folder)
    assert done.returncode == 0 and {case["outcome"] for case in cases} == {"passed", "xfailed"}
    missing = {**DECODER, "isolate": True, "python": "builds:absent", "xfail": known("error")}
    assert outcomes(run_cases(write_config(folder, s=missing))) == {"error"}


@pytest.mark.slow
def test_crashes_alone_prove_nothing(folder):
    write_config(folder, s={**DECODER, "keywords": {"no_such": 1}, "xfail": known("error")})
    done, _ = run_pytest(folder)
    assert done.returncode == 1 and "no answer of any subject was judged" in done.stdout


@pytest.mark.slow
def test_an_entry_whose_fault_is_gone_is_stale(folder):
    entries = known("error", "*/33x*") + known("high-bits", "*/33x*")
    write_config(folder, s={**DECODER, "isolate": True, "env": {"CRASH": "33"}, "xfail": entries})
    done, _ = run_pytest(folder)
    assert done.returncode == 1 and done.stdout.count("is stale") == 1 and "is high-bits" in done.stdout


@pytest.mark.slow
def test_todays_failures_are_a_list_that_excuses_just_them(folder):
    table = {
        **DECODER,
        "formats": ["F16", "F32", "Q8_0"],
        "isolate": True,
        "env": {"CRASH": "33"},
        "prepare_keywords": {"dtype": "float16"},
    }
    write_config(folder, s=table)
    before = run_pytest(folder)[1]
    listed = tomllib.loads(CliRunner().invoke(main, ["xfail", str(folder / "report.json")]).output)["xfail"]
    assert {"cases": "Q8_0/*", "fault": "error", "reason": listed[0]["reason"]} in listed
    assert any(each["cases"].startswith("*/33x") for each in listed)  # the crash, in every format at once
    assert len({each["fault"] for each in listed}) > 1
    write_config(folder, s={**table, "xfail": listed})
    done, after = run_pytest(folder)
    assert done.returncode == 0, done.stdout
    assert [case["outcome"] == "passed" for case in after] == [case["outcome"] == "passed" for case in before]


def test_variants_override_keys_and_add_to_tables(folder):
    variants = {
        "plain": {},
        "doubled": {"keywords": {"factor": 2}},
        "twice-negated": {"keywords": {"factor": -1}, "env": {"SIGN": "-1"}, "formats": ["F32"]},
    }
    config = write_config(folder, s={**DECODER, "isolate": True, "env": {"OTHER": "kept"}, "variants": variants})
    found = {tuple(name.split("/")[:2]): each.outcome for name, each in run_cases(config, "/wide/").items()}
    assert found == {("s.plain", "F16"): "passed", ("s.doubled", "F16"): "failed", ("s.twice-negated", "F32"): "passed"}
    assert load_config(config).subjects["s.twice-negated"].env == {"OTHER": "kept", "SIGN": "-1"}


def test_a_variant_feeds_its_namesake(folder):
    packer = {"role": "convert", "python": "builds:same", "formats": ["F16"], "layout": "ROW_MAJOR", "feeds": "s"}
    variants = {"a": {}, "b": {}}
    config = write_config(folder, p={**packer, "variants": variants}, s={**DECODER, "variants": variants})
    assert [spec.feeds for spec in load_config(config).subjects.values()] == ["s.a", "s.b", None, None]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"variants": {"a": {"precison": "f16"}}}, r"variants\.a\.precison: .*did you mean 'precision'"),
        ({"variants": {"a": {"formats": ["Q4K"]}}}, r"variants\.a\.formats: .*did you mean 'Q4_K'"),
        ({"variants": {"a": {"variants": {"b": {}}}}}, "a variant has no variants"),
        ({"xfail": known("wrong-layot")}, "did you mean 'wrong-layout'"),
        ({"xfail": [{"cases": "*", "reason": "why"}]}, "'fault' is a required property"),
        ({"formats": "Q4_0"}, "must be a list"),
    ],
)
def test_mistakes_are_named(folder, keys, said):
    with pytest.raises(ConfigError, match=said):
        load_config(write_config(folder, s=DECODER | keys))


def test_all_formats_are_those_that_the_layout_and_the_role_take(folder):
    def formats(**keys):
        table = {key: value for key, value in (DECODER | {"formats": "all"} | keys).items() if value}
        return list(load_config(write_config(folder, s=table)).subjects["s"].formats)

    contract = load_contract()
    assert formats() == [name for name in contract.formats if name not in ("Q8_1", "Q8_K")]
    assert formats(layout="GGML_8X4") == ["Q4_K", "Q5_K", "Q6_K"]
    assert formats(layout="CHECKPOINT") == contract.tensor_examples
    assert {"Q4_0", "IQ2_XXS"} & set(formats(role="quantize", layout=None, prepare=None)) == {"Q4_0"}


@pytest.mark.slow
@pytest.mark.parametrize("isolate", [False, True])
def test_what_a_build_lacks_can_count_as_not_checked(folder, isolate):
    table = {**DECODER, "formats": ["F16", "Q8_0"], "isolate": isolate}
    assert outcomes(run_cases(write_config(folder, s=table), "Q8_0")) == {"error"}
    write_config(folder, s={**table, "unsupported": "skip"})
    done, _ = run_pytest(folder)
    report = json.loads((folder / "report.json").read_text())
    assert (done.returncode, report["outcome"]) == (0, "incomplete")
    assert "needs AVX-512" in report["not_checked"][0]["reason"]


def test_a_commands_unsupported_can_too(folder):
    assert outcomes(run_cases(write_config(folder, s=line_subject("unsupported", "weight", unsupported="skip")))) == {
        "skipped"
    }


@pytest.mark.slow
def test_the_markdown_report_keeps_text_as_text(folder):
    markup = "<img src=x> [a](b) @someone\n# heading"
    (folder / "loud.py").write_text("def decode(weight):\n    raise KeyError('```\\n<b>')")
    loud = {"role": "decode", "python": "loud:decode", "formats": ["F16"], "layout": "ROW_MAJOR"}
    write_config(folder, loud=loud, s={**DECODER, "keywords": {"factor": 2}, "xfail": {"*/shape/*": markup}})
    for _ in range(2):  # the second replaces the first
        done, _ = run_pytest(folder, "--layout-report", "summary.md", PYTHONPATH=os.devnull)
    page = (folder / "summary.md").read_text(encoding="utf-8")
    assert done.returncode == 1 and page.startswith("## Layout conformance: violation")
    assert "| `F16` | `error (" in page and "### `constant-factor` in `s`" in page and "````text" in page
    assert "&#60;img src=x&#62; &#91;a&#93;(b) &#64;someone &#35; heading" in page
    (folder / "README.md").write_text("# Mine")
    assert CliRunner().invoke(main, ["xfail", str(folder / "README.md")]).exit_code == 2
