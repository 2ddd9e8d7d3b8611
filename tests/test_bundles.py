"""Building and verifying bundles, and what bad input gets."""

import hashlib
import json
import os
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import gguf
import numpy as np
import pytest

from bundle_tools import CASE, PLANAR, ROOT, built, bundle, case_of, contents, editing, forge, generated, prune
from contract_fixtures import load_contract


@pytest.fixture
def folder(tmp_path):
    return built(tmp_path / "goldens")


def test_a_reader_needs_only_json_and_the_values_agree_with_gguf(tmp_path):
    assert bundle("build", tmp_path / "b", "--formats", "q5_0")[0] == 0
    files = contents(tmp_path / "b")
    manifest = json.loads(files["manifest.json"])
    assert manifest["contract_version"] == load_contract().version
    assert {file["path"]: file["sha256"] for file in manifest["files"]} == {
        name: hashlib.sha256(data).hexdigest() for name, data in files.items() if name.endswith(".bin")
    }
    assert {case["id"] for case in manifest["cases"]} >= {"Q5_0/wide/4x96", "Q5_0/narrow/4x96/b32"}
    for case in manifest["cases"]:
        out, in_ = case["shape"]
        blocks = np.frombuffer(files[case["layouts"]["ROW_MAJOR"]], np.uint8).reshape(out, -1, 22)
        values = gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q5_0).reshape(out, in_)
        assert files[case["layouts"]["INPUT_BLOCK_MAJOR"]] == blocks.swapaxes(0, 1).tobytes()
        assert np.array_equal(np.frombuffer(files[case["decoded"]], "<f4"), values.ravel())
        if "activations" in case:
            x = np.frombuffer(files[case["activations"]], "<f4").reshape(-1, in_)
            expected, bounds = (np.frombuffer(files[path], "<f8") for path in (case["expected"], case["bounds"]["f32"]))
            assert np.array_equal(expected, (x.astype(float) @ values.T).ravel())
            assert (np.abs((x @ values.T).ravel() - expected) <= bounds).all()


@pytest.mark.parametrize("name", ["b", "b.zip"])
def test_an_engines_bundle_has_its_own_format_and_layout_and_verifies(tmp_path, name):
    built(tmp_path / name, PLANAR, ())
    status, output = bundle("verify", tmp_path / name)
    assert status == 0 and "planar-engine 1.0.0" in output and "what the installed contract generates" in output
    if name == "b":
        files = contents(tmp_path / name)
        layouts = case_of(json.loads(files["manifest.json"]), "Q3_P/wide/4x96")["layouts"]
        blocks = np.frombuffer(files[layouts["ROW_MAJOR"]], np.uint8).reshape(12, 14)
        assert files[layouts["PLANAR"]] == b"".join(
            part.tobytes() for part in (blocks[:, 2:10], blocks[:, 10:], blocks[:, :2])
        )


def test_a_bundle_embeds_only_the_definitions_that_it_uses():
    built_in, engine = generated()[0]["contract"], generated(PLANAR, ())[0]
    assert list(built_in["formats"]) == list(engine["base_contract"]["formats"]) == ["Q8_0"]
    assert {name for layout in built_in["layouts"].values() for name in layout.get("formats", ())} == {"Q8_0"}
    assert list(engine["base_contract"]["layouts"]) == ["ROW_MAJOR", "INPUT_BLOCK_MAJOR"]
    assert engine["contract"] == json.loads(PLANAR.read_bytes())


def test_gguf_files_load_with_gguf_and_need_no_bump(folder, tmp_path):
    assert bundle("build", tmp_path / "g", "--formats", "Q8_0", "--gguf-files")[0] == 0
    listed = json.loads((tmp_path / "g/manifest.json").read_bytes())["loader_files"]
    assert len(listed) > 5
    for file in listed:
        for tensor, entry in zip(gguf.GGUFReader(tmp_path / "g" / file["path"]).tensors, file["tensors"], strict=True):
            decoded = np.fromfile(tmp_path / "g" / entry["decoded"], "<f4").reshape(entry["shape"])
            assert tensor.name == entry["name"]
            assert np.array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), decoded)
    status, output = bundle("diff", folder, tmp_path / "g")
    assert status == 0 and "nothing changed" in output
    with editing(tmp_path / "g") as manifest:
        forge(tmp_path / "g", manifest, listed[0]["tensors"][0]["decoded"])
    status, output = bundle("verify", tmp_path / "g")
    assert status == 1 and listed[0]["tensors"][0]["decoded"] in output


@pytest.mark.parametrize("formats", ["Q8_0", "Q8_0,F32"])
def test_gguf_files_verify_and_list_each_tensors_own_format(tmp_path, formats):
    assert bundle("build", tmp_path / "g", "--formats", formats, "--gguf-files")[0] == 0
    assert bundle("verify", tmp_path / "g")[0] == 0
    listed = json.loads((tmp_path / "g/manifest.json").read_bytes())["loader_files"]
    for file in listed:
        types = [tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "g" / file["path"]).tensors]
        assert types == [entry["format"] for entry in file["tensors"]]
    assert any("mixed" in file["path"] for file in listed) == ("F32" in formats)


def build_elsewhere(python, target, seed, *options):
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(seed))
    command = [python, "-m", "layout_conformance", "bundle", "build", target, *options]
    subprocess.run(command, env={**os.environ, **threads, "PYTHONHASHSEED": str(seed)}, check=True)
    return target.read_bytes()


@pytest.mark.slow
def test_builds_are_identical_across_hash_seeds_threads_and_spellings(tmp_path):
    first = build_elsewhere(sys.executable, tmp_path / "a.zip", 1, "--formats", "Q4_0,MXFP4")
    assert first == build_elsewhere(sys.executable, tmp_path / "b.zip", 2, "--formats", "mxfp4", "--formats", "q4_0")


@pytest.mark.slow
def test_the_whole_bundle_is_small_verifies_and_is_the_same_on_the_oldest_numpy(tmp_path):
    if sys.version_info >= (3, 13):
        pytest.skip("NumPy 1.26 has no wheel for this Python")
    venv.create(tmp_path / "old", with_pip=True)
    python = tmp_path / "old" / ("Scripts" if os.name == "nt" else "bin") / "python"
    subprocess.run([python, "-m", "pip", "install", "-q", "numpy==1.26.0", ROOT], check=True)
    newest = build_elsewhere(sys.executable, tmp_path / "new.zip", 4)
    assert hashlib.sha256(newest).digest() == hashlib.sha256(build_elsewhere(python, tmp_path / "old.zip", 1)).digest()
    assert len(newest) < 20e6
    assert bundle("verify", tmp_path / "new.zip")[0] == 0


def test_a_bundle_of_the_first_manifest_version_still_verifies():
    """The file was built once, for a contract of its own. Never rebuild it."""
    status, output = bundle("verify", Path(__file__).with_name("bundle-of-manifest-version-1.zip"))
    assert status == 0 and "not checked: 1 large cases" in output


@pytest.mark.parametrize("resave", [lambda text: text.replace(b"\n", b"\r\n"), lambda text: b"\xef\xbb\xbf" + text])
def test_text_files_resaved_on_windows_still_verify(folder, resave):
    for name in ("manifest.json", ".gitattributes"):
        (folder / name).write_bytes(resave((folder / name).read_bytes()))
    assert bundle("verify", folder)[0] == 0


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "is cut short"),
        (lambda path: path.write_bytes(path.read_bytes() + b"\0"), "is longer"),
        (lambda path: path.write_bytes(path.read_bytes()[::-1]), "SHA-256"),
        (lambda path: path.with_name("notes.txt").write_text("mine"), "notes.txt is a stray"),
    ],
)
def test_damage_is_named(folder, harm, words):
    harm(next(folder.glob("Q8_0/*.decoded.bin")))
    status, output = bundle("verify", folder)
    assert status == 1 and words in output


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (lambda case: case["layouts"]["INPUT_BLOCK_MAJOR"], "is not the weight in INPUT_BLOCK_MAJOR"),
        (lambda case: case["decoded"], "is not what the weight decodes to"),
        (lambda case: case["expected"], "is not the product"),
        (lambda case: case["bounds"]["f16"], "is not the bounds"),
    ],
)
def test_a_wrong_file_with_a_matching_digest_fails(folder, file, words):
    with editing(folder) as manifest:
        forge(folder, manifest, file(case_of(manifest)))
    status, output = bundle("verify", folder)
    assert status == 1 and words in output and CASE in output


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda m: m["large_cases"].update({next(iter(m["large_cases"])): "0" * 64}), "inputs are not those"),
        (lambda m: m["large_cases"].popitem(), "lacks this case"),
        (lambda m: m["large_cases"].update({"Q8_0/dense/9x9": "0" * 64}), "no such case"),
        (lambda m: m["contract"]["formats"]["Q8_0"].update(ggml_type=7), "the contract inside is not"),
        (lambda m: m["tolerances"].update({"dense/f32": 1}), "looser for dense/f32"),
        (lambda m: m.update(contract_version="7.0.0"), "contract_version is 7.0.0"),
        (lambda m: case_of(m).update(shape=[4, 2**30]), "too short"),
        (lambda m: case_of(m).update(format="Q9_9"), "unknown format"),
    ],
)
def test_a_manifest_that_departs_from_its_contract_fails(folder, edit, words):
    with editing(folder) as manifest:
        edit(manifest)
    status, output = bundle("verify", folder)
    assert status == 1 and words in output


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        *(
            (lambda m, path=path: m["files"][0].update(path=path), "outside the bundle")
            for path in ("../x.bin", "Q8_0/../../x.bin", "/x.bin", "C:/x.bin", "a\\..\\x.bin", "x\x1b[2J")
        ),
        (lambda m: case_of(m).update(decoded="../x.bin"), "outside the bundle"),
        (lambda m: case_of(m).update(decoded="x.bin"), "not listed"),
        (lambda m: m["files"][0].update(bytes=10**15), "past the limit of 268,435,456"),
        (lambda m: [file.update(bytes=1 << 28) for file in m["files"]], "for a bundle"),
        (lambda m: m["cases"].append(m["cases"][0]), "listed twice"),
        (lambda m: case_of(m).pop("expected"), "'expected'"),
        (lambda m: m.update(manifest_version=2, novelty=True), "upgrade the package"),
        (lambda m: m["contract"].update(version="one"), "contract: version"),
    ],
)
def test_a_bad_manifest_is_refused(folder, edit, words):
    with editing(folder) as manifest:
        edit(manifest)
    status, output = bundle("verify", folder)
    assert status == 2 and words in output and "\x1b" not in output


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b'{"cases": [', "not valid JSON"),
        (b"[" * 10**5, "not valid JSON"),
        (b"[]", "object"),
        (b" " * 2**25, "at most"),
    ],
    ids=["cut", "deep", "list", "huge"],
)
def test_what_is_no_manifest_is_refused(tmp_path, text, words):
    (tmp_path / "manifest.json").write_bytes(text)
    status, output = bundle("verify", tmp_path)
    assert status == 2 and words in output


def test_a_link_out_of_the_bundle_is_refused(folder, tmp_path):
    path = next(folder.glob("Q8_0/*.bin"))
    path.symlink_to(path.rename(tmp_path / "outside.bin"))
    status, output = bundle("verify", folder)
    assert status == 2 and "leads outside" in output


def test_archives_that_are_cut_or_inflate_past_their_size(folder, tmp_path):
    whole = built(tmp_path / "b.zip").read_bytes()
    (tmp_path / "b.zip").write_bytes(whole[: len(whole) // 2])
    status, output = bundle("verify", tmp_path / "b.zip")
    assert status == 2 and "whole zip archive" in output
    with zipfile.ZipFile(tmp_path / "b.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in contents(folder).items():
            archive.writestr(name, bytes(10**6) if name.endswith("wide-4x96.decoded.bin") else data)
    status, output = bundle("verify", tmp_path / "b.zip")
    assert status == 1 and "is longer" in output


def test_a_rebuild_replaces_an_older_bundle_and_its_files(folder, tmp_path):
    before = contents(folder)
    with editing(folder) as manifest:
        del manifest["cases"][1:]
        prune(folder, manifest)
    assert contents(built(built(folder, PLANAR, ()))) == before
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", "Q8_0/mine.bin"])
@pytest.mark.parametrize("was_bundle", [False, True])
def test_a_users_files_are_never_overwritten_or_cleaned(tmp_path, name, was_bundle):
    target = built(tmp_path / "b") if was_bundle else tmp_path / "b"
    (target / name).parent.mkdir(parents=True, exist_ok=True)
    (target / name).write_text('{"name": "my web app"}')
    before = contents(tmp_path)
    status, output = bundle("build", target, "--formats", "Q8_0")
    assert status == 2 and "Nothing was overwritten" in output and contents(tmp_path) == before


@pytest.mark.parametrize("target", ["file.txt", "other.zip", ".", ".."])
def test_other_targets_that_would_lose_something_are_refused(tmp_path, monkeypatch, target):
    monkeypatch.chdir(tmp_path)
    Path("file.txt").write_text("mine")
    with zipfile.ZipFile("other.zip", "w") as archive:
        archive.writestr("mine.txt", "mine")
    before = contents(tmp_path)
    assert bundle("build", target, "--formats", "Q8_0")[0] == 2 and contents(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "step", "nth"),
    [
        ("b", "write_bytes", 9),
        ("b", "rename", 1),
        ("b", "replace", 1),
        ("b.zip", "write_bytes", 1),
        ("b.zip", "replace", 1),
    ],
)
def test_an_interrupted_build_leaves_the_old_bundle_whole(tmp_path, monkeypatch, name, step, nth):
    built(tmp_path / name)
    before, real, calls = contents(tmp_path), getattr(Path, step), []

    def interrupted(*arguments):
        calls.append(arguments)
        if len(calls) == nth:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(Path, step, interrupted)
    with pytest.raises(KeyboardInterrupt):
        built(tmp_path / name, PLANAR, ())
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("formats", "words"), [("Q4_9", "did you mean"), (",", "at least one")])
def test_bad_formats_write_nothing(tmp_path, formats, words):
    status, output = bundle("build", tmp_path / "b", "--formats", formats)
    assert status == 2 and words in output and not list(tmp_path.iterdir())
