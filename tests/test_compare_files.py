"""What `compare` reads, what it refuses, and what it writes."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import save_file

from compare_models import (
    CONFIG,
    findings,
    gaussian,
    gguf_tensors,
    report_of,
    run,
    source_tensors,
    write_folder,
    write_gguf,
)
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


def test_the_output_names_the_files_that_were_read(source, model):
    shard(source)
    write_folder(source, source_tensors(seed=1))  # left from an earlier save
    named = source / "model-00001-of-00002.safetensors"
    report = report_of(named, model)
    assert report["counts"]["fault"] == 1
    assert sorted(report["source_files"]) == sorted(
        str(path) for path in source.iterdir() if path.name != "model.safetensors"
    )
    assert f"Compared {named}, model-00002-of-00002.safetensors, " in run(named, model).stdout


def test_a_model_is_not_compared_with_itself_or_with_a_guess(source, model, tmp_path):
    (tmp_path / "link").symlink_to(source)
    for other in (source, source / "model.safetensors", tmp_path / "link"):
        assert "are one model" in run(source, other).output
    inside = Path(shutil.copy(model, source))
    assert findings(source, inside) == {UP: "fault wrong-rows"}
    assert "name one of model.safetensors, model.gguf" in run(source, source).output
    assert "only a text model and its mmproj" in run(source, model, inside).output
    (tmp_path / "pytorch_model.bin").write_bytes(b"PK")
    assert "save_pretrained" in run(source, tmp_path / "pytorch_model.bin").output


TOWER = {
    "model.vision_model.encoder.layers.0.self_attn.q_proj.weight": "v.blk.0.attn_q.weight",
    "model.vision_model.encoder.layers.1.self_attn.q_proj.weight": "v.blk.1.attn_q.weight",
    "model.connector.modality_projection.proj.weight": "mm.model.fc.weight",
}
SEEING = SOURCE | {name: gaussian((64, 64), seed) for seed, name in enumerate(TOWER)}
SEEING_CONFIG = {"model_type": "smolvlm", "text_config": CONFIG, "vision_config": {"hidden_size": 64}}


def test_a_text_model_and_its_mmproj(source, tmp_path):
    write_folder(source, SEEING, SEEING_CONFIG)
    text = write_gguf(tmp_path / "text.gguf", gguf_tensors(SOURCE))
    tower = {ours: SEEING[theirs] for theirs, ours in TOWER.items()}
    mmproj = write_gguf(tmp_path / "mmproj.gguf", tower, architecture="clip")
    for files in ([text], [mmproj], [mmproj, text]):
        report = report_of(source, *files)
        assert (report["outcome"], len(report["tensors"])) == ("holds", len(SEEING))
    assert report["values_read"] == sum(values.size for values in SEEING.values())
    del tower["v.blk.1.attn_q.weight"]
    assert findings(source, text, write_gguf(mmproj, tower, architecture="clip")) == {list(TOWER)[1]: "fault missing"}


def test_a_tower_that_the_config_still_declares_must_be_there(source, tmp_path):
    write_folder(source, SEEING, SEEING_CONFIG)
    assert findings(source, write_folder(tmp_path / "out", SOURCE)) == {}
    assert findings(source, write_folder(tmp_path / "out", SOURCE, SEEING_CONFIG)) == dict.fromkeys(
        TOWER, "fault missing"
    )


def test_faults_come_before_what_is_only_described(source, tmp_path):
    tensors = gguf_tensors(SOURCE) | {"a.weight": gaussian((8, 32), 1), "a.inv_freq": gaussian((8,), 1)}
    tensors[UP][40] = 0
    result = run(source, write_gguf(tmp_path / "model.gguf", tensors), "--html", tmp_path / "page.html")
    for text in (result.stdout, (tmp_path / "page.html").read_text("utf-8")):
        assert re.findall(r"(fault|unjudged|note) \[", text) == ["fault", "unjudged", "note"]


def test_processes_find_what_one_does(source, model, monkeypatch):
    monkeypatch.setattr("layout_conformance.models.compare.workers._BATCH_VALUES", 1 << 18)
    assert report_of(source, model, "--jobs", 3) == report_of(source, model, "--jobs", 1)


@pytest.mark.parametrize("dtype", ["int64", "uint64", "int32"])
def test_integers_must_be_equal(tmp_path, dtype):
    numbers = np.iinfo(dtype).max - np.arange(1, 100, dtype=dtype)
    for name, each in {"source": numbers, "same": numbers.copy(), "off": numbers + (np.arange(99) == 7)}.items():
        save_file({"ids": each, "w": SOURCE["model.norm.weight"]}, tmp_path / name)
    assert findings(tmp_path / "source", tmp_path / "same") == {}
    assert findings(tmp_path / "source", tmp_path / "off") == {"ids": "fault wrong-rows"}


@pytest.mark.parametrize("shape", [(), (1,), (3, 1, 4), (2, 131101), (262147,), (40, 24, 3, 3)])
def test_one_wrong_value_is_seen_in_any_shape(tmp_path, shape):
    values = np.asarray(np.random.default_rng(0).standard_normal(shape), np.float32)
    wrong = values.copy()
    wrong.flat[-1] += 0.3
    for name, each in {"source": values, "same": values.copy(), "off": wrong}.items():
        save_file({"w": each, "norm": SOURCE["model.norm.weight"]}, tmp_path / name)
    assert findings(tmp_path / "source", tmp_path / "same") == {}
    assert list(findings(tmp_path / "source", tmp_path / "off")) == ["w"]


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
    "ONNX graphs are not read": lambda s, model: (s / "model.safetensors").rename(s / "model.onnx"),
    "diffusers pipeline; give the folder of one of its models: unet": lambda s, model: (
        write_folder(s / "unet", SOURCE),
        (s / "model_index.json").write_text("{}"),
    ),
    "name one of model.safetensors, model.safetensors.index.json": lambda s, model: (shard(s), write_folder(s, SOURCE)),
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
