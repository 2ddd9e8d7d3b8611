"""A file that its own reader refuses never holds; valid ones open; and nothing is lost or replaced unasked."""

import ctypes
import faulthandler
import json
import os
import shutil
import struct
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.numpy

from bundle_tools import CASE, built, bundle, case_of, editing, forge
from checkpoint_files import audit, cli, in_kernel_order, random_tensor, small_model, write_gguf
from contract_fixtures import ContractError, fixture, load_contract
from layout_conformance.models.checkpoints import relayout
from layout_conformance.models.checkpoints.opening import open_checkpoint

MOVE, BACK = ("--layout", "INPUT_BLOCK_MAJOR"), ("--layout", "ROW_MAJOR")


def text(value):
    return struct.pack("<Q", len(value)) + value


def by_hand(path, offsets=(0, 32), key=(b"k", 0, b"1"), name=b"b", ne=(8,)):
    """Two F32 tensors of 32 bytes."""
    head = b"GGUF" + struct.pack("<IQQ", 3, 2, 1) + text(key[0]) + struct.pack("<I", key[1]) + key[2]
    for each, axes, offset in zip((b"a", name), ((8,), ne), offsets, strict=True):
        head += text(each) + struct.pack(f"<I{len(axes)}QIQ", len(axes), *axes, 0, offset)
    path.write_bytes(head + bytes(-len(head) % 32 + 128))
    return path


GGUFS = {
    "sound": ({}, True),
    "a key of 65,535 bytes": ({"key": (b"k" * 65535, 0, b"1")}, True),
    "unaligned": ({"offsets": (0, 36)}, False),
    "a gap": ({"offsets": (0, 64)}, False),
    "a gap at the start": ({"offsets": (32, 64)}, False),
    "out of order": ({"offsets": (32, 0)}, False),
    "a 64-bit alignment": ({"key": (b"general.alignment", 10, struct.pack("<Q", 32))}, False),
    "a signed alignment": ({"key": (b"general.alignment", 5, struct.pack("<i", 32))}, False),
    "a long name": ({"name": b"b" * 64}, False),
    "a nested array": ({"key": (b"k", 9, struct.pack("<IQIQ", 9, 1, 0, 0))}, False),
    "five axes": ({"ne": (8, 1, 1, 1, 1)}, False),
}


@pytest.mark.parametrize(("changes", "is_sound"), GGUFS.values(), ids=GGUFS)
def test_a_gguf_that_ggml_refuses_never_holds(tmp_path, changes, is_sound):
    source, converted = by_hand(tmp_path / "a.gguf"), by_hand(tmp_path / "b.gguf", **changes)
    result = cli("audit", source, converted, *BACK)
    assert (result.exit_code, "ggml would refuse it" in result.output) == ((0, False) if is_sound else (2, True))


@pytest.mark.slow
@pytest.mark.ggml
@pytest.mark.parametrize(("changes", "is_sound"), GGUFS.values(), ids=GGUFS)
def test_ggml_agrees(tmp_path, changes, is_sound):
    if "GGML_PREFIX" not in os.environ:
        pytest.skip("GGML_PREFIX is not set; see docs/reference/engines.md")
    path, library = by_hand(tmp_path / "m.gguf", **changes), Path(os.environ["GGML_PREFIX"], "lib/libggml-base.so")

    class Parameters(ctypes.Structure):
        _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))

    if not (child := os.fork()):  # some refusals are an abort
        faulthandler.disable()
        os.environ["GGML_NO_BACKTRACE"] = "1"
        read = ctypes.CDLL(str(library)).gguf_init_from_file
        read.argtypes, read.restype = (ctypes.c_char_p, Parameters), ctypes.c_void_p
        os._exit(0 if read(bytes(path), Parameters(True, None)) else 1)
    assert (os.waitpid(child, 0)[1] == 0) == is_sound


def test_a_model_for_an_engine_with_higher_limits_holds(tmp_path):
    model = by_hand(tmp_path / "a.gguf", name=b"b" * 100, ne=(8, 1, 1, 1, 1))
    assert cli("relayout", model, tmp_path / "b.gguf", *BACK).exit_code == 0
    assert cli("audit", model, tmp_path / "b.gguf", *BACK).exit_code == 0


@pytest.mark.parametrize(
    ("change", "tail", "status"),
    [
        ({}, 0, 0),
        ({"dtype": "F8_E4M3", "shape": [32]}, 0, 0),
        ({}, 1, 2),
        ({"data_offsets": [40, 72]}, 8, 2),
        ({"dtype": "Q8_0"}, 0, 2),
        ({"dtype": "U16"}, 0, 2),
    ],
    ids=["sound", "another dtype", "trailing bytes", "a hole", "unknown dtype", "wrong shape"],
)
def test_safetensors_that_their_library_refuses_never_hold(tmp_path, change, tail, status):
    entry = {"dtype": "F32", "shape": [8], "data_offsets": [0, 32]}
    head = json.dumps({"a": entry, "b": entry | {"data_offsets": [32, 64]} | change}).encode()
    (tmp_path / "m.safetensors").write_bytes(text(head) + bytes(64 + tail))
    assert cli("audit", by_hand(tmp_path / "a.gguf"), tmp_path / "m.safetensors", *BACK).exit_code == status


@pytest.mark.slow
def test_a_header_of_100_megabytes_and_an_index_of_100_000_tensors_open(tmp_path):
    names = [f"model.layers.{n // 1000}.mlp.experts.{n % 1000}.down_proj.weight_scale_inv" for n in range(100_000)]
    shard = tmp_path / "model-00001-of-00001.safetensors"
    head = {name: {"dtype": "U8", "shape": [1], "data_offsets": [n, n + 1]} for n, name in enumerate(names)}
    shard.write_bytes(text(json.dumps(head).encode().ljust(100_000_000)) + bytes(len(names)))
    (index := tmp_path / "index.json").write_text(json.dumps({"weight_map": dict.fromkeys(names, shard.name)}))
    assert index.stat().st_size > 9e6 and len(open_checkpoint(index, load_contract()).tensors) == len(names)


@pytest.mark.parametrize(
    ("listed", "status"),
    [("a1 b2", 0), ("a2 b1", 2), ("a1 b2 c2", 2), ("a3", 2)],
    ids=["right", "swapped", "one too many", "one too few"],
)
def test_an_index_must_say_where_each_tensor_is(tmp_path, listed, status):
    for shard, names in (("1", "a"), ("2", "b"), ("3", "ab")):
        safetensors.numpy.save_file({name: np.zeros(8, np.float32) for name in names}, tmp_path / shard)
    (tmp_path / "index.json").write_text(json.dumps({"weight_map": dict(listed.split())}))
    assert cli("audit", by_hand(tmp_path / "a.gguf"), tmp_path / "index.json", *BACK).exit_code == status


def test_an_audit_that_skips_every_moved_tensor_is_incomplete(tmp_path):
    model = {"w": random_tensor("Q8_0", (4, 96)), "norm": random_tensor("F32", (96,))}
    paths = write_gguf(tmp_path / "a.gguf", model), write_gguf(tmp_path / "b.gguf", in_kernel_order(model))
    assert (audit(*paths, "--skip", "norm")[0], audit(*paths, "--skip", "w")[0]) == (0, 2)


def test_an_extra_tensor_that_cannot_be_read_is_unchecked(tmp_path):
    model = {"w": random_tensor("Q8_0", (4, 96))}
    converted = in_kernel_order(model) | {"extra": (4, *model["w"][1:])}
    assert audit(write_gguf(tmp_path / "a.gguf", model), write_gguf(tmp_path / "b.gguf", converted))[0] == 2


def test_a_record_in_the_first_shard_describes_every_shard(tmp_path):
    source = write_gguf(tmp_path / "m.gguf", small_model())
    assert cli("relayout", source, tmp_path / "all.safetensors", *MOVE).exit_code == 0
    with safetensors.safe_open(tmp_path / "all.safetensors", "numpy") as file:
        metadata, shards = file.metadata(), {name: f"{n}.safetensors" for n, name in enumerate(file.keys())}
        for name, shard in shards.items():
            own = metadata | {"licence": "mine"} if shard[0] == "0" else {"later": "key", "licence": "yours"}
            safetensors.numpy.save_file({name: file.get_tensor(name)}, tmp_path / shard, own)
    (tmp_path / "index.json").write_text(json.dumps({"weight_map": shards, "metadata": {"total_size": 1, "by": "me"}}))
    result = cli("relayout", tmp_path / "index.json", tmp_path / "back.safetensors", *BACK)
    assert "not copied, so keep the source: later, licence, by\n" in result.output
    assert cli("audit", source, tmp_path / "back.safetensors", *BACK).exit_code == 0
    with safetensors.safe_open(tmp_path / "back.safetensors", "numpy") as file:
        assert file.metadata()["licence"] == "mine"


def test_metadata_is_kept_or_named(tmp_path):
    def prepare(writer):
        writer.add_string("split.note", "mine")

    write_gguf(tmp_path / "m.gguf", small_model(), prepare, split_max_tensors=3)
    first = tmp_path / "m-00001-of-00002.gguf"
    assert "metadata" not in cli("relayout", first, tmp_path / "o.gguf", *MOVE).output.replace(str(tmp_path), "")
    assert [key for key in gguf.GGUFReader(tmp_path / "o.gguf").fields if key.startswith("split")] == ["split.note"]
    assert "general.architecture" in cli("relayout", first, tmp_path / "o.safetensors", *MOVE).output


@pytest.mark.parametrize("limit", ["keys", "disk"])
def test_a_limit_is_checked_before_any_tensor_is_written(tmp_path, monkeypatch, limit):
    source = write_gguf(tmp_path / "m.gguf", small_model())
    if limit == "keys":  # the record is one more
        monkeypatch.setattr("layout_conformance.models.checkpoints.gguf_header.MAX_KEYS", 2)
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda path, usage=shutil.disk_usage: usage(path)._replace(free=9))
    monkeypatch.setattr(relayout, "_write_tensor", None)
    result = cli("relayout", source, tmp_path / "o.gguf", *MOVE)
    assert result.exit_code == 2 and "o.gguf: " in result.output and list(tmp_path.iterdir()) == [source]


@pytest.mark.skipif(os.name != "posix", reason="needs links, pipes and modes")
@pytest.mark.parametrize("name", ["out.gguf", "out.h", "out.zip"])
def test_a_link_is_written_through_and_a_pipe_is_left_alone(tmp_path, name):
    def write(target):
        commands = {
            "out.gguf": ("relayout", write_gguf(tmp_path / "m.gguf", small_model()), "--force", *MOVE),
            "out.h": ("bundle", "export", "--lang", "c", "--formats", "F16"),
            "out.zip": ("bundle", "build", "--formats", "F16"),
        }
        return cli(*commands[name], target).exit_code

    real, link, pipe = (tmp_path / f"{kind}-{name}" for kind in ("real", "link", "pipe"))
    assert write(real) == 0
    real.chmod(0o640)
    before = real.stat().st_ino
    link.symlink_to(real)
    os.mkfifo(pipe)
    assert (write(link), write(pipe)) == (0, 2)
    assert (
        link.is_symlink() and pipe.is_fifo() and real.stat().st_ino != before and real.stat().st_mode & 0o777 == 0o640
    )


def test_what_a_file_manager_leaves_in_a_bundle_is_no_stray(tmp_path):
    folder = built(tmp_path / "goldens")
    for name in (".DS_Store", "Q8_0/.DS_Store", "._manifest.json", "Thumbs.db"):
        (folder / name).write_bytes(b"\0")
    assert bundle("verify", folder)[0] == 0
    (folder / "._notes.txt").write_text("mine")
    assert bundle("verify", folder)[0] == 1


def test_a_bundle_cannot_loosen_a_bound_by_claiming_another_grade(tmp_path):
    folder = built(tmp_path / "goldens")
    with editing(folder) as manifest:
        case = case_of(manifest)
        del case["grade"]
        path = case["bounds"]["f32"]
        forge(folder, manifest, path, (np.fromfile(folder / path, "<f8") * 2).tobytes())
    status, output = bundle("verify", folder)
    assert status == 1 and f"{CASE}: its bounds for f32 are looser" in output


def test_a_big_endian_host_gets_no_wrong_reference(monkeypatch):
    weight = fixture("IQ2_XS").canonical
    monkeypatch.setattr(sys, "byteorder", "big")
    with pytest.raises(ContractError, match="big-endian"):
        weight.decode()
