"""Hold every built-in recipe to the real converters, on the tiny models of models.toml.

    check.py TOOLS [NAME...]

TOOLS is the folder that .ci/compare fills. Models that are not yet in TOOLS/tiny are built and converted first.
Each conversion must hold, but for the tensors that models.toml lists as `wrong`, which must be named.
With any one of its recipe's changes left out, or one tensor damaged, it must exit 1.
With its recipe taken away it must exit 2, and still exit 1 when it is damaged.
"""

import json
import random
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import gguf
import ml_dtypes
import numpy as np
from click.testing import CliRunner
from safetensors.numpy import load_file, save_file

from layout_conformance.cli import main as command
from layout_conformance.models.compare.recipe import Recipes

HERE = Path(__file__).parent
MODELS = tomllib.loads((HERE / "models.toml").read_text())["models"]
DAMAGES = ("zeroed", "noise", "dropped", "one row")


def build(tools, names):
    out = tools / "tiny"
    out.mkdir(exist_ok=True)
    if absent := [name for name in names if not (out / name).exists()]:
        subprocess.run([tools / "torch/bin/python", HERE / "build.py", tools, out, *absent], check=True)
    if absent := [name for name in names if MODELS[name].get("mlx", True) and not (out / name / "mlx").exists()]:
        subprocess.run([tools / "mlx/bin/python", HERE / "build_mlx.py", out, *absent], check=True)


def compared(source, converted, has_recipe=True, ignored=()):
    """Returns the exit status and the report."""
    options = ["--json", "--jobs", "1", *(f"--expect={pattern}=ignored" for pattern in ignored)]
    with ExitStack() as stack:
        if not has_recipe:
            stack.enter_context(mock.patch.object(Recipes, "_fitting", lambda *_: iter(())))
        result = CliRunner().invoke(command, ["compare", str(source), str(converted), *options])
    assert result.stdout, result.output
    return result.exit_code, json.loads(result.stdout)


class GgufCopy:
    """A GGUF file as `gguf` reads it, to be written again with other tensors."""

    def __init__(self, path):
        self.reader = gguf.GGUFReader(path)
        self.tensors = {tensor.name: tensor for tensor in self.reader.tensors}

    def values(self, name):
        tensor = self.tensors[name]
        return gguf.dequantize(tensor.data, tensor.tensor_type).reshape(tensor.shape[::-1].tolist())

    def write(self, folder, changed):
        """A changed tensor is None, or floats. Those are stored in Q8_0 where the original was quantized."""
        writer = gguf.GGUFWriter(folder / "changed.gguf", self.reader.fields["general.architecture"].contents())
        for key, field in self.reader.fields.items():
            if not key.startswith(("GGUF.", "general.")):
                writer.add_key_value(key, field.contents(), *field.types)
        for name, tensor in self.tensors.items():
            if name not in changed:
                writer.add_tensor(name, tensor.data, raw_dtype=tensor.tensor_type)
            elif changed[name] is not None:
                values = np.ascontiguousarray(changed[name], np.float32)
                is_quantized = "Q" in tensor.tensor_type.name and values.shape[-1] % 32 == 0
                kind = gguf.GGMLQuantizationType["Q8_0" if is_quantized else "F32"]
                writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return folder / "changed.gguf"


class MlxCopy:
    """The same for a folder of mlx_lm's, in which a changed tensor is stored as floats."""

    def __init__(self, path):
        self.path = path
        self.arrays = load_file(path / "model.safetensors")
        self.tensors = [name for name in self.arrays if not name.endswith((".scales", ".biases"))]

    def values(self, name):
        array = self.arrays[name]
        if array.dtype != np.uint32:
            return array.astype(np.float32)
        codes = (array[..., None] >> np.arange(0, 32, 4, dtype=np.uint32) & 15).reshape(*array.shape[:-1], -1)
        module = name.removesuffix(".weight")
        scales = self.arrays[f"{module}.scales"]
        groups = codes.reshape(*scales.shape, -1)
        if scales.dtype == np.uint8:  # MXFP4
            sizes = groups.astype(np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
            return (sizes * np.exp2(scales[..., None] - 127.0)).reshape(codes.shape).astype(np.float32)
        biases = self.arrays[f"{module}.biases"]
        return (groups * scales[..., None].astype("f") + biases[..., None].astype("f")).reshape(codes.shape).astype("f")

    def write(self, folder, changed):
        arrays = dict(self.arrays)
        for name, values in changed.items():
            for key in (name, *(name.removesuffix("weight") + part for part in ("scales", "biases"))):
                arrays.pop(key, None)
            if values is not None:
                arrays[name] = np.ascontiguousarray(values).astype(ml_dtypes.bfloat16)
        save_file(arrays, folder / "model.safetensors", {"format": "mlx"})
        return self.with_settings(folder)

    def with_settings(self, folder):
        shutil.copytree(self.path, folder, ignore=shutil.ignore_patterns("model.*"), dirs_exist_ok=True)
        return folder


def damaged(values, damage, seed):
    noise = np.random.default_rng(seed).normal(values.mean(), values.std(), values.shape)
    return {"zeroed": np.zeros_like(values), "noise": noise, "dropped": None}[damage]


def with_one_row_changed(copy, name, folder, seed):
    """Returns the copy with one row's own bytes from another row, so that the other rows keep their rounding."""
    if isinstance(copy, GgufCopy):
        path = Path(shutil.copy(copy.reader.data.filename, folder / "changed.gguf"))
        tensor = next(each for each in gguf.GGUFReader(path, "r+").tensors if each.name == name)
        rows = tensor.data.reshape(-1, tensor.data.shape[-1])
        rows[seed % (len(rows) - 1)] = rows[-1]
        return path
    arrays = {key: array.copy() for key, array in copy.arrays.items()}
    for key in {name, name.removesuffix("weight") + "scales", name.removesuffix("weight") + "biases"} & arrays.keys():
        rows = arrays[key].reshape(-1, arrays[key].shape[-1])
        rows[seed % (len(rows) - 1)] = rows[-1]
    save_file(arrays, folder / "model.safetensors", {"format": "mlx"})
    return copy.with_settings(folder)


def unchanged_sources(source, report, copy):
    """Returns, for each kind of change in the report, one tensor as a converter that forgot the change would leave it.

    That is the source's values in their own order: all of them, or as many as the converted tensor has room for.
    """
    arrays = load_file(source / "model.safetensors")
    forgotten = {}
    for row in report["tensors"]:
        is_changed = row["expected"] not in (None, "same") and row["kind"] not in forgotten
        if is_changed and row["relation"] != "ignored" and row["source"]["name"] in arrays:
            name = row["converted"]["name"]
            values = arrays[row["source"]["name"]].astype(np.float32)
            right = copy.values(name)
            is_only_reshaped = values.size == right.size and np.allclose(values.reshape(-1), right.reshape(-1), 0, 1e-6)
            is_piece = values.size > right.size
            if (
                values.shape == right.shape
                and "cut" in row["expected"]
                and "scaled" not in row["expected"]
                and np.corrcoef(values.flat, right.flat)[0, 1] > 0.99
            ):
                continue  # at this model's sizes its pieces are joined as they were
            if not is_only_reshaped:  # else it keeps the source's shape
                values = np.resize(values.reshape(-1)[::-1] if is_piece else values, right.shape)
            forgotten[row["kind"]] = (name, values)
    return forgotten.values()


def check(name, converted, folder):
    """Returns for each trial on one conversion its kind, its name, and whether the exit status was right."""
    source = converted.with_name("source")
    known_wrong = MODELS[name].get("wrong", {}).get(converted.name, [])
    for pattern in known_wrong:
        others = set(known_wrong) - {pattern}
        yield "its converter's own fault, exits 1", pattern, compared(source, converted, ignored=others)[0] == 1
    compare = partial(compared, ignored=known_wrong)
    status, report = compare(source, converted)
    yield "holds", "as it is", status == 0
    yield "without its recipe, exits 2", "as it is", compare(source, converted, has_recipe=False)[0] == 2
    copy = MlxCopy(converted) if converted.is_dir() else GgufCopy(converted)
    yield "written again with no change, holds", "as it is", compare(source, copy.write(folder, {}))[0] == 0
    inspected = CliRunner().invoke(command, ["inspect", str(converted), "--jobs", "1"])
    yield "holds under `inspect`", "as it is", inspected.exit_code == 0
    for tensor, values in unchanged_sources(source, report, copy):
        yield "a change left out, exits 1", tensor, compare(source, copy.write(folder, {tensor: values}))[0] == 1
    choice = random.Random(f"{name} {converted.name}")
    rows = [row for row in report["tensors"] if row["rows_read"] and row["paired_by"] == "name"]
    shapes = {row["converted"]["name"]: row["converted"]["shape"] for row in rows}
    for damage in DAMAGES:
        # One number that has changed could have been changed by any function.
        fitting = [
            each
            for each, shape in shapes.items()
            if np.prod(shape) >= 8 and (damage != "one row" or (min(shape) >= 32 and len(shape) == 2))
        ]
        tensor = choice.choice(sorted(fitting))
        seed = choice.randrange(1 << 20)
        if damage == "one row":
            wrong = with_one_row_changed(copy, tensor, folder, seed)
        else:
            wrong = copy.write(folder, {tensor: damaged(copy.values(tensor), damage, seed)})
        yield "damaged, exits 1", f"{tensor} {damage}", compare(source, wrong)[0] == 1
        yield "damaged and without its recipe, exits 1", f"{tensor} {damage}", compare(source, wrong, False)[0] == 1


def main(tools, *names):
    names = names or list(MODELS)
    build(Path(tools), names)
    tried = Counter()
    right = Counter()
    for name in names:
        conversions = [Path(tools, "tiny", name, each) for each in ("bf16.gguf", "q4_k_m.gguf", "mmproj.gguf", "mlx")]
        for converted in filter(Path.exists, conversions):
            with tempfile.TemporaryDirectory() as folder:
                for kind, trial, is_right in check(name, converted, Path(folder)):
                    tried[kind] += 1
                    right[kind] += is_right
                    if not is_right:
                        print(f"WRONG {name}/{converted.name}: {trial}: {kind}", flush=True)
    print(f"{len(names)} models")
    for kind, count in tried.items():
        print(f"{right[kind]:5} of {count:5} {kind}")
    sys.exit(right != tried)


if __name__ == "__main__":
    main(*sys.argv[1:])
