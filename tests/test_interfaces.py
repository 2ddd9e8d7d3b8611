"""The original incident, with the contract untouched: a kernel begins to read another block order."""

import json
import shutil
import subprocess
import sys

import pytest

from bundle_tools import built, bundle, copy_example, editing, git
from test_engine_examples import SMALL, edit, run_pytest
from test_export import run

CONFIG, CONTRACT = "layout-conformance.toml", "tinyengine/contract.json"


@pytest.fixture
def engine(tmp_path):
    folder = copy_example("engine", tmp_path / "engine")
    edit(folder / CONFIG, "[engine]", 'level = "quick"\n[engine]')
    edit(folder / CONTRACT, '"version": "1.0.0"', '"version": "1.0.1"')
    (folder / "test_release.py").unlink()
    return folder


def incident(engine):
    edit(
        engine / "tinyengine/__init__.py", "columns = _blocks(data,", "columns = _blocks(prepack(data, format, shape),"
    )
    edit(engine / CONFIG, 'feeds = "matmul"\n', "")


def release(folder, *options):
    """In a process of its own, since it imports the engine."""
    command = [sys.executable, "-B", "-m", "layout_conformance", "bundle", "release", *map(str, options)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


KERNEL = 'implements = "matmul"\n'
OWN_WORDS = 'role = "matmul"\nformats = ["Q4_0", "Q8_0"]\nlayout = "ROW_MAJOR"\n'
WAYS_ROUND = {
    "none": (KERNEL, KERNEL, "wrong-layout"),
    "no `implements`": (KERNEL, OWN_WORDS, "no subject implements"),
    "another layout": (KERNEL, f'{KERNEL}layout = "ROW_MAJOR"\n', "layout-mismatch"),
    "an xfail": (KERNEL, f'{KERNEL}xfail = {{"*" = "known"}}\n', "wrong-layout"),
    "one format": (KERNEL, f'{KERNEL}formats = ["Q4_0"]\n', "Q8_0: no subject implements"),
    "a skip": ("adapter:matmul", "skipper:matmul", "skipped"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("old", "new", "words"), WAYS_ROUND.values(), ids=WAYS_ROUND)
def test_release_refuses_the_incident(engine, old, new, words):
    incident(engine)
    (engine / "skipper.py").write_text("import pytest\ndef matmul(weight, x): pytest.skip('no GPU')")
    edit(engine / CONFIG, old, new)
    status, output = release(engine, "goldens.zip")
    assert status == 1 and words in output, output
    assert not (engine / "releases/1.0.1.json").exists() and not (engine / "goldens.zip").exists()


@pytest.mark.slow
def test_release_passes_right_code_from_any_folder(engine, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    status, output = release(elsewhere, "--contract", engine / CONTRACT)
    assert status == 0 and "ok: the code of 'matmul' holds" in output and "no code" not in output
    assert (engine / "releases/1.0.1.json").exists() and not list(elsewhere.iterdir())
    incident(engine)
    assert release(elsewhere, "--contract", engine / CONTRACT)[0] == 1


@pytest.mark.slow
def test_release_says_when_no_code_was_checked(engine):
    incident(engine)
    status, output = release(engine, "--unchecked")
    assert status == 0 and "no code was checked" in output
    (engine / CONFIG).write_text(f'[engine]\npath = "{CONTRACT}"')
    status, output = release(engine)
    assert status == 0 and "no code was checked" in output


@pytest.mark.slow
def test_only_a_first_release_may_come_before_its_adapter(engine):
    (engine / "adapter.py").unlink()
    assert release(engine)[0] == 2
    shutil.rmtree(engine / "releases")
    status, output = release(engine)
    assert status == 0 and "no code was checked" in output


@pytest.mark.slow
@pytest.mark.parametrize("drops_engine", [False, True])
def test_pytest_fails_where_a_released_interface_has_no_subject(engine, drops_engine):
    incident(engine)
    edit(engine / CONFIG, KERNEL, OWN_WORDS)
    if drops_engine:
        (engine / CONFIG).write_text(f'[subjects.kernel]\npython = "adapter:matmul"\n{OWN_WORDS}')
    status, output = run_pytest(engine, *SMALL, "-k", "narrow")
    assert status == 1 and "no subject implements its interface 'matmul'" in " ".join(output.split())
    shutil.rmtree(engine / "releases")  # as in a project downstream
    assert run_pytest(engine, *SMALL, "-k", "narrow")[0] == 0


def test_a_project_inside_an_engines_repository_does_not_answer_for_it(engine, need):
    need("git")
    git(engine, "init")
    downstream = copy_example("downstream", engine / "downstream")
    edit(downstream / CONFIG, "../engine/", "../")
    assert run_pytest(downstream, *SMALL)[0] == 0


@pytest.mark.slow
def test_every_record_is_judged_and_a_major_bump_mends_the_chain(engine, monkeypatch):
    monkeypatch.chdir(engine)
    for version in ("1.0.1", "1.0.2", "1.0.3"):
        with editing(engine / CONTRACT) as contract:
            contract["version"], contract["interfaces"]["matmul"]["layout"] = version, "ROW_MAJOR"
        assert bundle("release", "--unchecked", "--releases", "apart")[0] == 0
    shutil.copytree("apart", "releases", dirs_exist_ok=True)
    status, output = bundle("check")
    assert status == 1 and "1.0.0 as released -> 1.0.3" in output
    edit(engine / CONTRACT, "1.0.3", "2.0.0")
    assert bundle("release", "--unchecked")[0] == bundle("check")[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("table", ["", '[engine]\nversion = ">=1,<2"', '[engine]\nname = "tinyengine"'])
def test_a_vendored_bundle_is_enough_to_pin_an_engine(engine, tmp_path, table):
    downstream = copy_example("downstream", tmp_path / "downstream")
    subject = (downstream / CONFIG).read_text().partition("[subjects")
    (downstream / CONFIG).write_text(f'bundle = "goldens.zip"\n{table}\n{"".join(subject[1:])}')
    built(downstream / "goldens.zip", engine / CONTRACT, ())
    status, output = run_pytest(downstream, *SMALL)
    assert status == 0 and "tinyengine 1.0.1" in output, output
    document = json.loads((engine / CONTRACT).read_bytes()) | {"version": "2.0.0"}
    document["interfaces"]["matmul"]["layout"] = "ROW_MAJOR"
    (tmp_path / "next.json").write_text(json.dumps(document))
    status, output = run_pytest(
        downstream, *SMALL, f"--layout-bundle={built(tmp_path / 'new', tmp_path / 'next.json', ())}"
    )
    assert (status, "outside" in output) == (4, True) if "version" in table else "layout-mismatch" in output


# A Q8_0 kernel and decoder that need whole tiles of 16 rows, in either block order.
C_ENGINE = r"""
#include <stdio.h>
#include <string.h>
#include "fixtures.h"

static void show(lf_result r) { printf("%s %s\n", r.fault ? r.fault : "ok", r.layout ? r.layout : "-"); }

int main(void) {
    static float w[LF_MAX_ELEMENTS], y[LF_MAX_BATCH * LF_MAX_OUT];
    const lf_fixture *f = lf_find_interface("matmul", "Q8_0"), *unpack = lf_find_interface("unpack", "Q8_0");
    if (f->out % 16 || lf_find_interface("matmul", "Q4_K")) return 1;
    if (lf_find_tall("Q8_0", f->layout)->data != f->data) return 1;
    for (int fault = 0; fault < 3; fault++) {
        size_t blocks = f->in / 32;
        for (size_t i = 0; i < f->out * f->in; i++) {
            size_t o = i / f->in, b = i % f->in / 32;
            const unsigned char *block = f->data + 34 * (fault == 1 ? o * blocks + b : b * f->out + o);
            _Float16 d;
            memcpy(&d, block, 2);
            w[i] = (float)d * (fault == 2 ? block[2 + i % 32] : (signed char)block[2 + i % 32]);
        }
        for (size_t i = 0; i < f->batch * f->out; i++) {
            y[i] = 0;
            for (size_t k = 0; k < f->in; k++) y[i] += f->x[i / f->out * f->in + k] * w[i % f->out * f->in + k];
        }
        show(lf_check_matmul(f, y, LF_F32));
        show(lf_check_decode(f, w, LF_F32));
    }
    show(lf_check_convert(unpack, f->canonical, f->size));
    show(lf_check_convert(unpack, unpack->source, f->size));
}
"""


def test_the_c_export_stops_the_incident(engine, need):
    with editing(engine / CONTRACT) as contract:
        unpack = {"role": "convert", "formats": ["Q8_0"], "layout": "ROW_MAJOR", "source": "INPUT_BLOCK_MAJOR"}
        contract["interfaces"]["unpack"] = unpack
    assert bundle("export", "--lang", "c", "--contract", engine / CONTRACT, engine / "fixtures.h")[0] == 0
    (engine / "main.c").write_text(C_ENGINE)
    run(engine, need("cc"), "main.c", "-o", "main")
    verdicts = ["ok -"] * 2 + ["wrong-layout ROW_MAJOR"] * 2 + ["wrong-value -"] * 2
    assert run(engine, engine / "main") == [*verdicts, "ok -", "wrong-layout INPUT_BLOCK_MAJOR"]


@pytest.mark.slow
def test_a_skip_does_not_hide_a_second_subjects_failure_from_the_release(engine):
    source = "import adapter, pytest\ndef gpu(w, x):\n"
    source += "    return pytest.skip('small') if w.shape[0] < 8 else {}adapter.matmul(w, x)"
    with (engine / CONFIG).open("a") as file:
        file.write(f'[subjects.gpu]\n{KERNEL}python = "second:gpu"')
    for sign, status in (("-", 1), ("", 0)):
        (engine / "second.py").write_text(source.format(sign))
        assert release(engine)[0] == status


@pytest.mark.slow
def test_release_finds_a_config_in_a_folder_below(engine):
    incident(engine)
    (engine / "tests").mkdir()
    for name in (CONFIG, "adapter.py"):
        (engine / name).rename(engine / "tests" / name)
    edit(engine / "tests" / CONFIG, CONTRACT, f"../{CONTRACT}")
    status, output = release(engine, "--contract", CONTRACT)
    assert status == 1 and "wrong-layout" in output


def test_records_beside_the_contract_are_the_projects_too(engine):
    (engine / "releases").rename(engine / "tinyengine/releases")
    incident(engine)
    edit(engine / CONFIG, KERNEL, OWN_WORDS)
    assert "no subject implements its interface" in run_pytest(engine, *SMALL, "-k", "narrow")[1]


def test_a_project_that_pins_a_bundle_exports_that_engines_fixtures(engine, tmp_path, monkeypatch):
    built(tmp_path / "goldens.zip", engine / CONTRACT, ())
    monkeypatch.chdir(tmp_path)
    by_option = bundle("export", "--lang", "c", "--contract", "goldens.zip")
    (tmp_path / CONFIG).write_text('bundle = "goldens.zip"')
    assert bundle("export", "--lang", "c") == by_option and 'NAME "tinyengine"' in by_option[1]
