"""Exported source is compiled and run, with right code and wrong."""

import shutil
import subprocess

import pytest

from bundle_tools import PLANAR, bundle, editing
from contract_fixtures import load_contract

C_PROGRAM = r"""
#include <stdio.h>
#include <string.h>
#include "fixtures.h"

static void show(lf_result r) { printf("%s %s\n", r.fault ? r.fault : "ok", r.layout ? r.layout : "-"); }

int main(void) {
    static unsigned char moved[12 * 34];
    static float w[16 * 768], y[LF_MAX_BATCH * 16];
    const lf_fixture *f = lf_find("Q8_0", "INPUT_BLOCK_MAJOR");
    for (size_t o = 0; o < 4; o++)
        for (size_t b = 0; b < 3; b++) memcpy(moved + (b * 4 + o) * 34, f->canonical + (o * 3 + b) * 34, 34);
    show(lf_check_convert(f, moved, sizeof moved));
    show(lf_check_convert(f, f->canonical, f->size));
    show(lf_check_convert(lf_find("Q8_0", "ROW_MAJOR"), moved, sizeof moved));
    show(lf_check_convert(f, moved, sizeof moved - 1));
    moved[sizeof moved - 1] ^= 1;
    show(lf_check_convert(f, moved, sizeof moved));
    show(lf_check_convert(lf_find("Q8_0", "NONE"), moved, sizeof moved));

    int right = 0, caught = 0;
    for (f = lf_fixtures; f < lf_fixtures + LF_FIXTURE_COUNT; f++) {
        size_t last = f->out * f->in - 1;
        memcpy(w, f->decoded, sizeof *w * (last + 1));
        for (size_t i = 0; i < f->batch * f->out; i++) {
            y[i] = 0;
            for (size_t k = 0; k < f->in; k++) y[i] += f->x[i / f->out * f->in + k] * w[i % f->out * f->in + k];
        }
        right += !lf_check_decode(f, w, LF_F32).fault && !lf_check_matmul(f, y, LF_F32).fault;
        for (size_t k = 0; k <= last; k++) w[k] *= 1.0005f;
        int graded = lf_check_decode(f, w, LF_F32).fault && !lf_check_decode(f, w, LF_BF16).fault;
        unsigned nan = 0x7FC00000;
        memcpy(&y[3], &nan, 4);
        caught += graded && lf_check_matmul(f, y, LF_BF16).index == 3;
    }
    printf("%d %d of %d\n", right, caught, LF_FIXTURE_COUNT);
    return 0;
}
"""
# An int8 kernel, right and then with a fault: one scale for a row's blocks, codes rounded down, 0 / 0.
C_INT8_PROGRAM = r"""
#include <math.h>
#include <stdio.h>
#include "fixtures.h"

static float peak_of(const float *x, size_t count) {
    float peak = 0;
    while (count--) peak = fmaxf(peak, fabsf(*x++));
    return peak;
}

int main(void) {
    static float y[LF_MAX_BATCH * 4];
    const lf_fixture *f = lf_find("Q8_0", "ROW_MAJOR");
    for (int fault = 0; fault < 4; fault++) {
        for (size_t i = 0; i < f->batch * f->out; i++) {
            const float *x = f->x + i / f->out * f->in, *w = f->decoded + i % f->out * f->in;
            y[i] = fault == 3 ? 0 / peak_of(x, f->in) : 0;
            for (size_t k = 0; k < f->in; k++) {
                float d = peak_of(x + k / 32 * 32, 32) / 127, code = floorf(x[k] / d + (fault == 2 ? 0.001f : 0.5f));
                if (d) y[i] += code * (fault == 1 ? peak_of(x, f->in) / 127 : d) * w[k];
            }
        }
        puts(lf_check_matmul(f, y, LF_F32).fault ? "caught" : "ok");
    }
}
"""
KOTLIN_PROGRAM = """
import `in`.fixtures.*

fun show(failure: LayoutFailure?) = println("${failure?.fault ?: "ok"} ${failure?.layout ?: "-"}")

fun main() {
    val q = LayoutFixtures.find("Q8_0", "INPUT_BLOCK_MAJOR")
    val moved = ByteArray(12 * 34)
    for (o in 0..3) for (b in 0..2)
        q.canonical.copyInto(moved, (b * 4 + o) * 34, (o * 3 + b) * 34, (o * 3 + b + 1) * 34)
    show(q.checkConvert(moved))
    show(q.checkConvert(q.canonical))
    show(LayoutFixtures.find("Q8_0", "ROW_MAJOR").checkConvert(moved))
    show(q.checkConvert(moved.copyOf(moved.size - 1)))
    moved[moved.size - 1]++
    show(q.checkConvert(moved))
    if (runCatching { LayoutFixtures.find("Q8_0", "NONE") }.isFailure) println("no-fixture -")

    var right = 0
    var caught = 0
    for (f in LayoutFixtures.all) {
        val (w, x) = f.decoded to f.x
        val y = FloatArray(f.batch * f.rows)
        for (i in y.indices) for (k in 0 until f.columns)
            y[i] += x[i / f.rows * f.columns + k] * w[i % f.rows * f.columns + k]
        if (f.checkDecode(w) == null && f.checkMatmul(y) == null) right++
        for (k in w.indices) w[k] *= 1.0005f
        y[3] = Float.NaN
        val graded = f.checkDecode(w) != null && f.checkDecode(w, LayoutPrecision.BF16) == null
        if (graded && f.checkMatmul(y, LayoutPrecision.BF16)?.index == 3) caught++
    }
    println("$right $caught of ${LayoutFixtures.all.size}")

    // A kernel that takes block (o, b) from where ROW_MAJOR keeps it.
    val t = LayoutFixtures.findTall("Q8_0", "INPUT_BLOCK_MAJOR")
    val (good, x) = t.decoded to t.x
    val bad = FloatArray(good.size) { good[(it / 32 % t.rows * 3 + it / 32 / t.rows) * 32 + it % 32] }
    val y = FloatArray(t.batch * t.rows)
    for (i in y.indices) for (k in 0 until 96) y[i] += x[i / t.rows * 96 + k] * bad[i % t.rows * 96 + k]
    show(t.checkMatmul(y))
    show(t.checkDecode(bad))
    if (runCatching { LayoutFixtures.findInterface("matmul", "Q8_0") }.isFailure) println("no-fixture -")
}
"""
CONVERTERS = [
    "ok -",
    "wrong-layout ROW_MAJOR",
    "wrong-layout INPUT_BLOCK_MAJOR",
    "wrong-length -",
    "wrong-byte -",
    "no-fixture -",
]
EVERY_FIXTURE = sum(
    layout.holds(load_contract().format(name))
    for layout in load_contract().layouts.values()
    for name in load_contract().weight_formats
)


def run(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize(
    ("options", "flags", "count"),
    [pytest.param((), (), EVERY_FIXTURE, marks=pytest.mark.slow), (("--contract", PLANAR), ("-O2", "-ffast-math"), 6)],
)
def test_c(tmp_path, need, options, flags, count):
    assert bundle("export", "--lang", "c", tmp_path / "fixtures.h", *options)[0] == 0
    (tmp_path / "main.c").write_text(C_PROGRAM)
    run(tmp_path, need("cc"), "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", *flags, "main.c", "-o", "main")
    assert run(tmp_path, tmp_path / "main") == [*CONVERTERS, f"{count} {count} of {count}"]


@pytest.mark.parametrize(("options", "verdict"), [((), "caught"), (("--suite", 1), "ok")])
def test_the_exported_rows_catch_faults_of_activations(tmp_path, need, options, verdict):
    assert bundle("export", "--lang", "c", "--formats", "Q8_0", tmp_path / "fixtures.h", *options)[0] == 0
    (tmp_path / "main.c").write_text(C_INT8_PROGRAM)
    run(tmp_path, need("cc"), "main.c", "-o", "main", "-lm")
    assert run(tmp_path, tmp_path / "main") == ["ok", verdict, verdict, verdict]


@pytest.mark.slow
def test_kotlin(tmp_path, need):
    assert bundle("export", "--lang", "kotlin", tmp_path / "Fixtures.kt", "--package", "in.fixtures")[0] == 0
    (tmp_path / "main.kt").write_text(KOTLIN_PROGRAM)
    run(tmp_path, need("kotlinc"), "-Werror", "Fixtures.kt", "main.kt", "-include-runtime", "-d", "main.jar")
    misread = ["wrong-layout ROW_MAJOR"] * 2
    totals = f"{EVERY_FIXTURE} {EVERY_FIXTURE} of {EVERY_FIXTURE}"
    assert run(tmp_path, need("java"), "-jar", "main.jar") == [*CONVERTERS, totals, *misread, "no-fixture -"]


def test_kotlin_needs_no_platform():
    status, source = bundle("export", "--lang", "kotlin", "--formats", "Q4_K")
    assert status == 0 and "object LayoutFixtures" in source
    assert "import " not in source and "java." not in source


def test_kotlin_has_the_interfaces():
    source = bundle("export", "--lang", "kotlin", "--contract", PLANAR, "--package", "in.co.object")[1]
    assert "package `in`.co.`object`\n" in source and '"matmul",' in source


def test_only_an_earlier_export_is_overwritten(tmp_path):
    arguments = ("export", "--lang", "c", "--formats", "F16", tmp_path / "f.h")
    assert bundle(*arguments)[0] == bundle(*arguments)[0] == 0
    (tmp_path / "f.h").write_text("mine")
    assert bundle(*arguments)[0] == 2 and (tmp_path / "f.h").read_text() == "mine"


def test_a_users_text_does_not_become_code(tmp_path):
    assert bundle("export", "--lang", "kotlin", "--package", "a; fun main() {}")[0] == 2
    with editing(shutil.copyfile(PLANAR, tmp_path / "contract.json")) as contract:
        contract["description"] = "*/ #error"
    status, source = bundle("export", "--lang", "c", "--contract", tmp_path / "contract.json")
    assert status == 0 and "#error" not in source
