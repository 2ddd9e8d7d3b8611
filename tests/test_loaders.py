"""The load role: gguf's reader passes, and each file fault is caught and named."""

import json
import math

import gguf
import numpy as np
import pytest

from checkpoint_files import faults_of, run_subject
from contract_fixtures import load_contract
from contract_fixtures.suite.plans.loader_files import TENSOR_NAME, file_contents, loader_files
from contract_fixtures.suite.scope import Scope
from layout_conformance.errors import ConfigError

CONTRACT = load_contract()
KNOWN_TO_GGUF = [
    name for name in CONTRACT.weight_formats if name in gguf.GGMLQuantizationType.__members__ and name != "Q1_0"
]


def find(path, name):
    reader = gguf.GGUFReader(path)
    return reader, next(tensor for tensor in reader.tensors if tensor.name == name)


def load(path, name):
    _, tensor = find(path, name)
    return gguf.dequantize(tensor.data, tensor.tensor_type)


def load_at(place):
    """A loader that takes the tensor from byte `place(reader, tensor, header_end)`."""

    def loader(path, name):
        reader, tensor = find(path, name)
        last = reader.tensors[-1].field
        start = place(reader, tensor, last.offset + sum(part.nbytes for part in last.parts))
        data = np.resize(reader.data[start : start + tensor.n_bytes], tensor.n_bytes)
        with np.errstate(all="ignore"):
            return gguf.dequantize(data, tensor.tensor_type).reshape(tensor.shape[::-1])

    return loader


def aligned_to(alignment):
    return load_at(lambda r, t, end: math.ceil(end / alignment) * alignment + t.data_offset - r.data_offset)


def then(change):
    return lambda path, name: change(load(path, name))


def sum_of_sizes(reader, tensor, _end):
    return reader.data_offset + sum(each.n_bytes for each in reader.tensors if each.data_offset < tensor.data_offset)


def always_pads(reader, tensor, end):
    return end + int(reader.alignment) - end % int(reader.alignment) + tensor.data_offset - reader.data_offset


def expert_stride_of_one_row(w):
    rows = w.reshape(-1, w.shape[-1])
    return np.stack([rows[e : e + w.shape[1]] for e in range(len(w))]) if w.ndim == 3 else w


FAULTY = {
    "unreversed": ("orientation", then(lambda w: w.reshape(w.shape[::-1]))),
    "transposed": ("orientation", then(lambda w: w.T)),
    "unreversed-then-transposed": ("orientation", then(lambda w: w.reshape(w.shape[::-1]).T)),
    "guesses-tall": ("orientation", then(lambda w: w.T if w.ndim == 2 and w.shape[0] < w.shape[1] else w)),
    "guesses-wide": ("orientation", then(lambda w: w.T if w.ndim == 2 and w.shape[0] > w.shape[1] else w)),
    "square-only": ("orientation", then(lambda w: w.T if w.shape == w.shape[::-1] else w)),
    "assumes-16": ("file-offset", aligned_to(16)),
    "assumes-32": ("file-offset", aligned_to(32)),
    "assumes-64": ("file-offset", aligned_to(64)),
    "never-pads": ("file-offset", aligned_to(1)),
    "always-pads": ("file-offset", load_at(always_pads)),
    "sums-sizes": ("file-offset", load_at(sum_of_sizes)),
    "first-expert": ("expert-stride", then(lambda w: w[[0] * len(w)] if w.ndim == 3 else w)),
    "third-expert": ("expert-stride", then(lambda w: w[np.arange(len(w)) % 2] if w.ndim == 3 else w)),
    "row-stride": ("expert-stride", then(expert_stride_of_one_row)),
    "flat": ("unknown", then(np.ravel)),
}


@pytest.mark.parametrize("format", ["F16", "Q4_0", "Q6_K"])
def test_ggufs_reader_passes(tmp_path, format):
    assert faults_of(run_subject(tmp_path, "load", load, [format])) == set()


@pytest.mark.slow
def test_ggufs_reader_passes_every_format_thoroughly(tmp_path):
    assert faults_of(run_subject(tmp_path, "load", load, KNOWN_TO_GGUF, level="thorough")) == set()


@pytest.mark.parametrize("name", FAULTY)
@pytest.mark.parametrize("format", ["Q8_0", *(pytest.param(f, marks=pytest.mark.slow) for f in ("F32", "F16", "Q4_K"))])
def test_file_faults_are_named_even_at_the_quick_level(tmp_path, name, format):
    fault, loader = FAULTY[name]
    assert faults_of(run_subject(tmp_path, "load", loader, [format], level="quick")) == {fault}


def test_value_faults_are_named(tmp_path):
    def swaps_nibbles(w):
        return w.reshape(-1, 2, 16).swapaxes(1, 2).reshape(w.shape)

    def as_bf16(path, name):
        return gguf.dequantize(find(path, name)[1].data.view(np.uint8), gguf.GGMLQuantizationType.BF16)

    assert faults_of(run_subject(tmp_path, "load", then(swaps_nibbles), ["Q4_0"], level="quick")) == {"code-order"}
    assert faults_of(run_subject(tmp_path, "load", as_bf16, ["F16"], level="quick")) == {"wrong-float-codec"}


def test_a_loader_that_writes_to_the_file_fails(tmp_path):
    def scribbles(path, name):
        values = load(path, name).copy()
        np.memmap(path, mode="r+")[-1] ^= 1
        return values

    assert faults_of(run_subject(tmp_path, "load", scribbles, ["Q4_0"], level="quick")) == {"changed-by-use"}


@pytest.mark.parametrize("format", ["F32", "Q5_K"])
def test_files_are_as_described(tmp_path, format):
    for index, file in enumerate(loader_files(CONTRACT.format(format), Scope())):
        path, tensors = tmp_path / f"{index}.gguf", file.tensors(CONTRACT)
        contents, offsets = file_contents(file, tensors)
        contents.tofile(path)
        reader, wanted = find(path, TENSOR_NAME)
        last = reader.tensors[-1].field
        assert (last.offset + sum(part.nbytes for part in last.parts)) % 256 == file.header_end
        assert reader.alignment == (file.alignment or 32)
        assert tuple(wanted.shape[::-1]) == file.shape
        assert {tensor.tensor_type.name for tensor in reader.tensors} == {format, file.neighbour_format or format}
        assert offsets == {tensor.name: tensor.data_offset for tensor in reader.tensors}
        assert [each.data.tobytes() for each in reader.tensors] == [each.weight.data.tobytes() for each in tensors]


def test_each_level_includes_the_one_before():
    format = CONTRACT.format("Q4_0")
    quick, standard, thorough = (set(loader_files(format, Scope(level))) for level in ("quick", "standard", "thorough"))
    assert quick < standard < thorough


def test_a_format_without_a_type_id_is_a_config_error(tmp_path):
    format = {key: value for key, value in CONTRACT.document["formats"]["Q8_0"].items() if key != "ggml_type"}
    engine = {"schema_version": 1, "name": "e", "version": "1.0.0", "extends": ">=1", "formats": {"OWN": format}}
    (tmp_path / "engine.json").write_text(json.dumps(engine))
    with pytest.raises(ConfigError, match="OWN has no `ggml_type`"):
        run_subject(tmp_path, "load", load, ["OWN"], top='engine = {path = "engine.json"}')


def with_first_type(path, name):
    reader, tensor = find(path, name)
    kind, shape = reader.tensors[0].tensor_type, tensor.shape[::-1].tolist()
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    data = np.resize(reader.data[tensor.data_offset :], np.prod(shape) // elements * size)
    return gguf.dequantize(data, kind).reshape(shape)


def without_nested_arrays(path, name):
    if any(field.types[:2] == [gguf.GGUFValueType.ARRAY] * 2 for field in find(path, name)[0].fields.values()):
        raise UnicodeDecodeError("utf-8", b"", 0, 1, "as when the next key is read from the array's bytes")
    return load(path, name)


@pytest.mark.parametrize(("loader", "kind"), [(with_first_type, "mixed"), (without_nested_arrays, "nested")])
def test_files_of_mixed_types_and_nested_arrays_fail_what_only_they_show(tmp_path, loader, kind):
    with np.errstate(all="ignore"):
        verdicts = run_subject(tmp_path, "load", loader, ["Q8_0"])
    assert {name.split("/")[2]: each.outcome for name, each in verdicts.items() if each.outcome != "passed"} == {
        kind: "failed"
    }


def test_a_strict_loader_passes(tmp_path):
    def strict(path, name):
        reader, tensor = find(path, name)
        assert reader.fields["general.quantization_version"].contents() == 2
        stems = [each.name[: -len(".weight")] for each in reader.tensors]  # as MLX names a tensor's scales
        assert len(set(stems)) == len(stems)
        if tensor.shape[0] % 32 and "tail" in only:
            raise ValueError("a row is whole vectors")
        return load(path, name)

    for only, format, level in (("", "Q4_0", "standard"), ("tail", "F16", "thorough")):
        assert faults_of(run_subject(tmp_path, "load", strict, [format], only=only, level=level)) == set()


def raising_if(has_cause):
    def loader(path, name):
        if has_cause(gguf.GGUFReader(path)):
            raise IndexError("out of range")
        return load(path, name)

    return loader


@pytest.mark.parametrize(
    ("loader", "only", "fault", "text"),
    [
        (
            raising_if(lambda file: "fixture.array11" in file.fields),
            "metadata/",
            "metadata",
            "`fixture.array11`, of type ARRAY of INT64",
        ),
        (
            raising_if(lambda file: "blk.11.weight" in [t.name for t in file.tensors]),
            "metadata/",
            "unknown",
            "tensor `blk.11.weight`",
        ),
        (raising_if(lambda file: file.alignment == 16), "align16", "unknown", "`general.alignment` is 16"),
        (raising_if(lambda file: len(file.tensors[0].shape) == 3), "experts/", "unknown", "a tensor of [3, 4, 96]"),
        (
            lambda path, name: load(
                path, next(t.name for t in gguf.GGUFReader(path).tensors if t.name.startswith(name))
            ),
            "metadata/",
            "wrong-tensor",
            "returns the tensor `blk.1.weight_a.weight` when asked for `blk.1.weight`",
        ),
    ],
    ids=["key", "neighbour", "alignment", "shape", "prefix"],
)
def test_a_failure_is_narrowed_to_the_part_of_the_file_that_causes_it(tmp_path, loader, only, fault, text):
    for verdict in run_subject(tmp_path, "load", loader, ["Q4_0"], only=only, level="quick").values():
        assert verdict.diagnosis.fault == fault
        assert text in verdict.diagnosis.message


def test_a_loader_that_loads_nothing_is_an_error(tmp_path):
    verdicts = run_subject(tmp_path, "load", raising_if(lambda file: True), ["Q4_0"], level="quick")
    assert {verdict.outcome for verdict in verdicts.values()} == {"error"}
