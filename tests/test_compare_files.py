"""What `compare` reads, what it refuses, and what it writes."""

import json
import re
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import save_file

from compare_models import CONFIG, findings, gguf_tensors, report_of, run, source_tensors, write_folder, write_gguf
from layout_conformance.cli import main

SOURCE = source_tensors()
UP = "blk.1.ffn_up.weight"


@pytest.fixture
def source(tmp_path):
    return write_folder(tmp_path / "source", SOURCE)


@pytest.fixture
def model(tmp_path):
    tensors = gguf_tensors(SOURCE)
    tensors[UP][40] = 0
    return write_gguf(tmp_path / "model.gguf", tensors)


def shard(folder):
    (folder / "model.safetensors").unlink()
    homes = {name: f"model-0000{at % 2 + 1}-of-00002.safetensors" for at, name in enumerate(SOURCE)}
    for file in set(homes.values()):
        save_file({name: SOURCE[name] for name in homes if homes[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


def test_shards_and_splits_are_one_model(source, model, tmp_path):
    shard(source)
    for name in ("", "config.json", "model.safetensors.index.json", "model-00002-of-00002.safetensors"):
        assert findings(source / name, model) == {UP: "fault wrong-rows"}
    (tmp_path / "split").mkdir()
    write_gguf(tmp_path / "split/m.gguf", gguf_tensors(SOURCE), split_max_tensors=8)
    (source / "model.safetensors.index.json").unlink()
    for name in ("", "m-00002-of-00003.gguf"):
        assert report_of(source, tmp_path / "split" / name)["counts"]["holds"] == len(SOURCE)


@pytest.mark.parametrize("name", ["moved.gguf", "moved.safetensors"])
def test_relayouts_output_is_read_in_its_layout(source, model, name):
    arguments = ["relayout", str(model), str(model.with_name(name)), "--layout", "GGML_8X8"]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    assert findings(source, model.with_name(name)) == {UP: "fault wrong-rows"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(source, model, encoding):
    text = json.dumps(CONFIG | {"limit": float("inf"), "num_attention_heads": 8.0}, indent=2)
    (source / "config.json").write_text(text, encoding, newline="\r\n")
    assert findings(source, model) == {UP: "fault wrong-rows"}


def cut(path):
    path.write_bytes(path.read_bytes()[:-100])


BAD = {
    "cut short": lambda source, model: cut(model),
    "safetensors library refuses": lambda source, model: cut(source / "model.safetensors"),
    "no such file": lambda source, model: model.unlink(),
    "neither GGUF nor safetensors": lambda source, model: model.write_text("<html>404</html>"),
    "config.json: not valid JSON": lambda source, model: (source / "config.json").write_text("{"),
    "pytorch_model.bin is not read": lambda s, model: (s / "model.safetensors").rename(s / "pytorch_model.bin"),
    "00002.safetensors: there is no": lambda s, model: (shard(s), (s / "model-00002-of-00002.safetensors").unlink()),
    "several models": lambda s, model: shutil.copy(
        (s / "model.safetensors").rename(s / "a.safetensors"), s / "b.safetensors"
    ),
    "resembles its namesake": lambda source, model: write_folder(source, source_tensors(seed=1)),
    "share no tensor": lambda source, model: write_folder(source, {"other": np.eye(3, dtype="f")}),
}


@pytest.mark.parametrize("words", BAD)
def test_bad_input_is_refused_by_name(source, model, words):
    BAD[words](source, model)
    result = run(source, model)
    assert result.exit_code == 2 and result.output.startswith("Error: ")
    assert words in result.output


@pytest.mark.parametrize(
    ("expectation", "words"),
    [("*=twisted", "no relation"), ("*=scaled", "no relation"), ("nothing=same", "matches no tensor"), ("*", "form")],
)
def test_a_bad_expectation_is_refused(source, model, expectation, words):
    result = run(source, model, "--expect", expectation)
    assert result.exit_code == 2
    assert words in result.output


def test_the_page_replaces_nothing_but_an_earlier_page(source, model, tmp_path):
    (tmp_path / "link.html").symlink_to(model)
    inputs = {path: path.read_bytes() for path in (model, *source.iterdir())}
    for path in (*inputs, source, tmp_path / "link.html", model / "page.html"):
        result = run(source, model, "--html", path)
        assert result.exit_code == 2 and result.output.startswith("Error: ")
    page = tmp_path / "new/page.html"
    assert [run(source, model, "--html", page).exit_code for _ in range(2)] == [1, 1]
    assert re.findall(r'<td class="fault" title="(\S+)', page.read_text("utf-8")) == [UP]
    assert page.read_text("utf-8").count("<td ") == len(SOURCE)
    assert run(source, tmp_path / "absent.gguf", "--html", page).exit_code == 2
    assert not page.exists()
    assert inputs == {path: path.read_bytes() for path in inputs}


def test_a_name_stays_text(source, tmp_path):
    name, page = 'x.1.<b>"\x1b[2J\n::error::', tmp_path / "page.html"
    model = write_gguf(tmp_path / "model.gguf", gguf_tensors(SOURCE) | {name: np.ones(7, "f")})
    result = run(source, model, "--html", page)
    assert r'<b>"\x1b[2J\n:' in result.stdout
    assert not re.search('<b>"|\x1b', page.read_text("utf-8"))
    assert "&lt;b&gt;&#34;" in page.read_text("utf-8")
    assert findings(source, model) == {name: "unjudged extra"}


def test_every_half_float_is_read_as_numpy_reads_it(tmp_path):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(-1, 256)
    finite = halves[np.isfinite(halves).all(axis=1)]
    save_file({"finite": finite, "all": halves}, tmp_path / "narrow.safetensors")
    save_file({"finite": finite.astype("f"), "all": halves.astype("f")}, tmp_path / "wide.safetensors")
    report = report_of(tmp_path / "narrow.safetensors", tmp_path / "wide.safetensors")
    assert [(row["status"], row["error"]) for row in report["tensors"]] == [("holds", 0)] * 2


def test_floats_that_were_rounded_before_they_were_widened(tmp_path):
    values = np.random.default_rng(0).standard_normal((8, 64), np.float32)
    for name, each in {"source": values, "half": values.astype("f2").astype("f"), "off": values.round(3)}.items():
        save_file({"w": each}, tmp_path / name)
    assert findings(tmp_path / "source", tmp_path / "half") == {}
    assert findings(tmp_path / "source", tmp_path / "off") == {"w": "fault differs"}
