"""The header readers agree with `gguf` and `safetensors`, and refuse bad files quickly and clearly."""

import json
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoint_files import cli, random_tensor, small_model, write_gguf
from contract_fixtures import ContractError, load_contract
from layout_conformance.models.checkpoints.opening import open_checkpoint
from subjects import IN_GGUF

CONTRACT = load_contract()


def every_value_type(writer):
    writer.add_custom_alignment(64)
    for kind in gguf.GGUFValueType:
        if kind != gguf.GGUFValueType.ARRAY:
            value = "text" if kind == gguf.GGUFValueType.STRING else 1
            writer.add_key_value(f"one.{kind.name}", value, kind)
            writer.add_key_value(f"many.{kind.name}", [value] * 3, gguf.GGUFValueType.ARRAY, kind)
    writer.add_array("nested", [["a", "bc"], ["d"]])


def test_agrees_with_gguf(tmp_path):
    formats = [*IN_GGUF, "I8", "I16", "I32", "I64", "F64"]
    tensors = {f"größe.{name}": random_tensor(name, (2, 3, 256)[index % 3 :]) for index, name in enumerate(formats)}
    path = write_gguf(tmp_path / "m.gguf", tensors, every_value_type)
    ours, theirs = open_checkpoint(path, CONTRACT), gguf.GGUFReader(path)
    assert [(t.name, t.type, t.shape, t.offset, t.size) for t in ours.tensors] == [
        (t.name, t.tensor_type.name, tuple(t.shape[::-1]), t.data_offset, t.n_bytes) for t in theirs.tensors
    ]
    offsets = {key: field.offset for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert {key: span.start for key, span in ours.keys.items()} == offsets


def test_agrees_with_safetensors(tmp_path):
    arrays = {kind: np.arange(6).astype(kind).reshape(2, 3) for kind in ("uint8", "float16", "int64", "bool", "uint32")}
    path = tmp_path / "m.safetensors"
    safetensors.numpy.save_file({**arrays, "empty": np.zeros((0, 3))}, path, {"note": "x"})
    found = {t.name: path.read_bytes()[t.offset : t.offset + t.size] for t in open_checkpoint(path, CONTRACT).tensors}
    assert found == {name: array.tobytes() for name, array in arrays.items()} | {"empty": b""}


def text(value):
    return struct.pack("<Q", len(value)) + value


def header(*, tensors=(), keys=(), counts=None, version=3):
    counts = counts or (len(tensors), len(keys))
    return struct.pack("<4sIQQ", b"GGUF", version, *counts) + b"".join((*keys, *tensors)) + bytes(256)


def entry(name=b"w", ne=(32,), type_id=0, offset=0):
    return text(name) + struct.pack(f"<I{len(ne)}QIQ", len(ne), *ne, type_id, offset)


def key(name, codes, *values):
    return text(name) + struct.pack(f"<{codes}", *values)


def safetensors_of(table, data=b"1234"):
    return text(json.dumps(table).encode()) + data


U8 = {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}
BAD = {
    "it is empty": b"",
    "its magic is b'GGML'": b"GGML" + bytes(40),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
    "version 1": header(version=1),
    "version 4": header(version=4),
    "runs past the end": b"GGUF\3\0",
    "tensors, and the limit": header(counts=(1 << 62, 0)),
    "metadata keys, and the limit": header(counts=(0, 1 << 62)),
    "bytes in one string": header(keys=[struct.pack("<Q", 1 << 60)]),
    "more than 4,194,304 strings": header(keys=[key(b"k", "IIQ", 9, 8, 1 << 40)]),
    r"past the end .*key 'floats'": header(keys=[key(b"floats", "IIQ", 9, 6, 1 << 61)]),
    r"past the end .*key 'words'": header(keys=[key(b"words", "IIQQ", 9, 8, 2, (1 << 64) - 1)]),
    "too many arrays": header(keys=[key(b"k", "I", 9) + struct.pack("<IQ", 9, 1) * 2000]),
    "13 is no type": header(keys=[key(b"k", "I", 13)]),
    "given twice": header(keys=[key(b"k", "IB", 0, 1)] * 2),
    "alignment is 0": header(keys=[key(b"general.alignment", "II", 4, 0)]),
    "alignment is 24": header(keys=[key(b"general.alignment", "II", 4, 24)]),
    "wrong type": header(keys=[key(b"general.alignment", "If", 6, 64)]),
    "not UTF-8": header(tensors=[entry(b"\xff")]),
    "dimensions": header(tensors=[entry(ne=(1,) * 9)]),
    "'far' ends at byte": header(tensors=[entry(b"far", offset=1 << 63)]),
    "'huge' ends at byte": header(tensors=[entry(b"huge", ne=(1 << 32, 1 << 32))]),
    "'odd' ends at byte": header(tensors=[entry(b"odd", type_id=99, offset=1 << 20)]),
    "overlap": header(tensors=[entry(b"a"), entry(b"b", offset=32)]),
    "two tensors named": header(tensors=[entry(ne=(8,)), entry(ne=(8,), offset=32)]),
    "its name must end like": header(keys=[key(b"split.count", "IH", 2, 3)]),
    "header too large": struct.pack("<Q", 1 << 40) + b"{}",
    "invalid JSON in header": text(b"{]"),
    "invalid offset for tensor": safetensors_of({"w": {**U8, "data_offsets": [4, 0]}}),
    "invalid shape": safetensors_of({"w": {**U8, "shape": [5]}}),
    "not fully covered": safetensors_of({"w": U8}, b"12"),
    "expected a map": safetensors_of({"__metadata__": [1]}),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_files_are_refused(tmp_path, message):
    (tmp_path / "m").write_bytes(BAD[message])
    tracemalloc.start()
    try:
        with pytest.raises(ContractError, match=message):
            open_checkpoint(tmp_path / "m", CONTRACT)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_the_commands_refuse_with_status_2(tmp_path):
    big = write_gguf(tmp_path / "big.gguf", small_model(), endianess=gguf.GGUFEndian.BIG)
    for source, message in ((big, "big-endian"), (tmp_path, "not a file"), (tmp_path / "none", "no such file")):
        for command in ("audit", "relayout"):
            result = cli(command, source, tmp_path / "out.gguf", "--layout", "ROW_MAJOR")
            assert (result.exit_code, message in result.output) == (2, True)


def test_an_index_names_only_files_beside_it(tmp_path):
    (tmp_path / "index.json").write_text(json.dumps({"weight_map": {"w": "../m.safetensors"}}))
    with pytest.raises(ContractError, match="not the name of a file beside the index"):
        open_checkpoint(tmp_path / "index.json", CONTRACT)


@pytest.fixture(scope="module", params=["gguf", "safetensors"])
def valid(request, tmp_path_factory):
    """The bytes of a small file with a record, where its header ends, and where its last tensor does."""
    folder = tmp_path_factory.mktemp("valid")
    tensors = {"w": random_tensor("Q4_0", (2, 96)), "v": random_tensor("F32", (8,))}
    path = folder / f"out.{request.param}"
    cli("relayout", write_gguf(folder / "m.gguf", tensors), path, "--layout", "INPUT_BLOCK_MAJOR")
    found = open_checkpoint(path, CONTRACT).tensors
    return path, path.read_bytes(), min(t.offset for t in found), max(t.offset + t.size for t in found)


def test_every_cut_is_refused(valid):
    path, data, _, end = valid
    for length in range(end):
        path.write_bytes(data[:length])
        with pytest.raises(ContractError):
            open_checkpoint(path, CONTRACT)


NUMBERS = st.sampled_from([0, 1, 8, 9, 1 << 31, 1 << 32, 1 << 63, (1 << 64) - 1]).map(struct.Struct("<Q").pack)
PATCHES = st.binary(min_size=1, max_size=4) | NUMBERS | st.sampled_from([b"0", b"9", b"-", b"[", b'"', b"."])


@settings(max_examples=250)
@given(edits=st.lists(st.tuples(st.integers(0, 999), PATCHES), min_size=1, max_size=3))
def test_a_damaged_header_is_refused_or_stays_inside_the_file(valid, edits):
    path, data, header_end, _ = valid
    damaged = bytearray(data)
    for place, patch in edits:
        at = place * header_end // 1000
        damaged[at : at + len(patch)] = patch
    path.write_bytes(damaged)
    try:
        tensors = open_checkpoint(path, CONTRACT).tensors
    except ContractError as error:
        assert str(error).startswith(str(path))
    else:
        assert all(t.offset + t.size <= len(damaged) for t in tensors if t.size)
