"""`relayout`: its output read with `gguf` and `safetensors`, converted again, and never half written."""

import errno
import json
import os
import tracemalloc

import gguf
import numpy as np
import pytest
import safetensors.numpy

from checkpoint_files import (
    audit,
    cli,
    in_kernel_order,
    planar_engine,
    random_tensor,
    small_model,
    statuses,
    write_gguf,
)
from contract_fixtures import PackedWeight, load_contract
from layout_conformance.models.checkpoints import matrices

KERNEL, KEY = "INPUT_BLOCK_MAJOR", "contract_fixtures.layouts"
MODEL = small_model()


@pytest.fixture
def source(tmp_path):
    return write_gguf(tmp_path / "source.gguf", MODEL, lambda writer: writer.add_custom_alignment(64))


def convert(source, name, layout=KERNEL, *options):
    result = cli("relayout", source, source.with_name(name), "--layout", layout, *options)
    assert result.exit_code == 0, result.output
    return source.with_name(name)


def refusal(source, output, *options):
    result = cli("relayout", source, output, "--layout", KERNEL, *options)
    assert result.exit_code == 2
    return result.output


def bytes_of(tensors):
    return {name: data.tobytes() for name, (_, _, data) in tensors.items()}


def test_gguf_output_is_moved_recorded_and_not_decodable_by_mistake(source):
    reader = gguf.GGUFReader(convert(source, "out.gguf"))
    assert {tensor.name: tensor.data.tobytes() for tensor in reader.tensors} == bytes_of(in_kernel_order(MODEL))
    assert [tensor.tensor_type.name for tensor in reader.tensors] == ["I8", "F32", "F16", "I8", "I8", "I32"]
    assert reader.fields["tokenizer.ggml.tokens"].contents() == ["a", "größe", "<s>"]
    record = json.loads(reader.fields[KEY].contents())
    assert record["contracts"] == {"contract-fixtures": load_contract().version}
    assert record["tensors"]["blk.0.experts.weight"] == {"format": "Q4_K", "layout": KERNEL, "shape": [3, 16, 768]}


def test_safetensors_output(source):
    output = convert(source, "out.safetensors")
    arrays = safetensors.numpy.load_file(output)
    assert {name: array.tobytes() for name, array in arrays.items()} == bytes_of(in_kernel_order(MODEL))
    assert (arrays["blk.0.attn.weight"].shape, arrays["blk.0.router.weight"].dtype) == ((24, 90), np.float16)
    assert audit(source, output)[0] == 0
    assert audit(source, convert(output, "back.gguf", "ROW_MAJOR"), layout="ROW_MAJOR")[0] == 0


@pytest.mark.parametrize("suffix", ["gguf", "safetensors"])
def test_converting_again_moves_nothing(source, suffix):
    once = convert(source, f"once.{suffix}")
    assert convert(once, f"twice.{suffix}").read_bytes() == once.read_bytes()


def test_a_chain_of_layouts_leads_back_to_the_source(source):
    path = source
    for index, layout in enumerate([KERNEL, "GGML_8X8", "GGML_4X4", KERNEL, "ROW_MAJOR"]):
        before, path = path, convert(path, f"{index}.gguf", layout)
        assert (audit(source, path, layout=layout)[0], audit(before, path, layout=layout)[0]) == (0, 0)
    assert path.read_bytes() == source.read_bytes()


@pytest.mark.parametrize(
    "layout", [KERNEL, "GGML_8X8", "GGML_4X8", "PLANAR", "PLANAR_COLUMNS", "COLUMN_TILES", "PAIRS"]
)
@pytest.mark.parametrize("window", [40, 400, 4000])
def test_windows_give_the_same_bytes_as_a_move_in_memory(tmp_path, source, monkeypatch, layout, window):
    monkeypatch.setattr(matrices, "WINDOW_BYTES", window)
    monkeypatch.setattr(matrices, "MAX_WINDOW_BYTES", window)
    monkeypatch.setattr(matrices, "WINDOW_ROWS", 7)
    engine = planar_engine(tmp_path)
    contract, output = load_contract(engine), convert(source, "out.gguf", layout, "--contract", engine)
    found = {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(output).tensors}
    for name in ("blk.0.attn.weight", "blk.0.experts.weight"):
        format, shape, data = MODEL[name]
        target = layout if contract.layout(layout).holds(contract.format(format)) else "ROW_MAJOR"
        experts = data.reshape(-1, *data.shape[-3:])
        weights = [PackedWeight(format, "ROW_MAJOR", shape[-2:], each, contract=contract) for each in experts]
        assert found[name] == b"".join(weight.to_layout(target).data.tobytes() for weight in weights)
    assert audit(source, output, "--contract", engine, layout=layout)[0] == 0
    assert convert(output, "back.gguf", "ROW_MAJOR", "--contract", engine).read_bytes() == source.read_bytes()


def test_what_cannot_be_moved_stays_as_it_is_and_is_listed(tmp_path):
    odd = {"unknown": (99, (2, 64), np.ones(40, np.uint8)), "ragged": random_tensor("Q4_0", (6, 64))}
    source, output = write_gguf(tmp_path / "m.gguf", odd | MODEL), tmp_path / "out.gguf"
    said = cli("relayout", source, output, "--layout", "GGML_8X8").output
    for words in ("unknown: type 99", "ragged: GGML_8X8 takes rows in groups of 8", "not defined for Q8_0"):
        assert words in said
    left = dict.fromkeys(["ragged", "token_embd.weight"], "left-canonical")
    assert statuses(audit(source, output, layout="GGML_8X8")[1]) == {"unknown": "unchecked", **left}
    assert convert(output, "back.gguf", "ROW_MAJOR").read_bytes() == source.read_bytes()
    assert "cannot go into safetensors" in refusal(source, tmp_path / "out.safetensors")


def test_a_split_model_becomes_one_file(tmp_path):
    write_gguf(tmp_path / "m.gguf", MODEL, split_max_tensors=4)
    first, second = sorted(tmp_path.glob("m-*"))
    whole = write_gguf(tmp_path / "whole.gguf", MODEL)
    assert convert(first, "a.gguf").read_bytes() == convert(whole, "b.gguf").read_bytes()
    assert "never overwritten" in refusal(first, second, "--force")


def stored(path, **changes):
    """A file as the first release wrote it. Do not update it: it stands for files that users keep."""
    record = {
        "record_version": 1,
        "contracts": {"contract-fixtures": load_contract().version},
        "tensors": {"w": {"format": "Q4_0", "layout": KERNEL, "shape": [2, 96]}},
    }
    blocks = np.repeat(np.array([0, 3, 1, 4, 2, 5], np.uint8), 18)
    return write_gguf(path, {"w": ("I8", (2, 54), blocks)}, lambda w: w.add_string(KEY, json.dumps(record | changes)))


def test_record_version_1_opens(tmp_path):
    (tensor,) = gguf.GGUFReader(convert(stored(tmp_path / "m.gguf"), "back.gguf", "ROW_MAJOR")).tensors
    assert (tensor.tensor_type.name, tensor.data.reshape(6, 18)[:, 0].tolist()) == ("Q4_0", [0, 1, 2, 3, 4, 5])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"record_version": 2}, "upgrade the package"),
        ({"contracts": {"contract-fixtures": "2.0.0"}}, "may mean something else"),
        ({"contracts": {"engine": "1.0.0"}}, "name it with --contract"),
        ({"tensors": {"w": {"format": "Q8_0", "layout": KERNEL, "shape": [2, 96]}}}, "not what the stored I8"),
        ({"tensors": {"w": {"format": "Q4_0", "layout": "GGML_4X4", "shape": [2, 96]}}}, "groups of 4"),
        ({"tensors": {"w": {"format": "Q4_0", "layout": KERNEL}}}, "'shape' is a required"),
    ],
)
def test_a_record_that_cannot_be_trusted_is_refused(tmp_path, changes, message):
    assert message in refusal(stored(tmp_path / "m.gguf", **changes), tmp_path / "out.gguf")


def test_an_engines_major_bump_stops_its_old_files(tmp_path, source):
    output = convert(source, "out.gguf", "PAIRS", "--contract", planar_engine(tmp_path))
    assert audit(source, output, "--contract", planar_engine(tmp_path, "1.1.0"), layout="PAIRS")[0] == 0
    assert "written under e 1.0.0" in refusal(
        output, tmp_path / "x.gguf", "--contract", planar_engine(tmp_path, "2.0.0")
    )


def test_nothing_is_overwritten_by_accident(tmp_path, source):
    before, link, other = source.read_bytes(), tmp_path / "link.gguf", tmp_path / "other.gguf"
    os.link(source, link)
    other.write_bytes(b"precious")
    assert "never overwritten" in refusal(source, source, "--force")
    assert "never overwritten" in refusal(source, link, "--force")
    assert "--force" in refusal(source, other)
    assert "must end in .gguf or .safetensors" in refusal(source, tmp_path / "out.bin")
    assert (source.read_bytes(), other.read_bytes()) == (before, b"precious")
    assert audit(source, convert(source, other.name, KERNEL, "--force"))[0] == 0


def test_a_failed_write_leaves_the_folder_as_it_was(tmp_path, source, monkeypatch):
    def full(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "out.gguf").write_bytes(b"precious")
    monkeypatch.setattr(os, "fsync", full)
    assert "not written: No space left" in refusal(source, tmp_path / "out.gguf", "--force")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.gguf", "source.gguf"]
    assert (tmp_path / "out.gguf").read_bytes() == b"precious"


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(70000, 4096), (4, 1 << 26)])
def test_a_tensor_larger_than_the_memory_limit(tmp_path, shape):
    source = write_gguf(tmp_path / "m.gguf", {"w": random_tensor("Q8_0", shape)})
    assert source.stat().st_size > 256 << 20
    tracemalloc.start()
    try:
        output = convert(source, "out.gguf")
        assert audit(source, output)[0] == 0
        assert audit(source, source)[1]["w"]["found_layout"] == "ROW_MAJOR"
        assert tracemalloc.get_traced_memory()[1] < 128 << 20
    finally:
        tracemalloc.stop()
        for path in tmp_path.iterdir():
            path.unlink()
