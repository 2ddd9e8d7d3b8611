"""For the tests of loaders, quantizers and checkpoints: run one subject, and write models with `gguf`."""

import json
import math

import gguf
import numpy as np
from click.testing import CliRunner

from contract_fixtures import load_contract
from layout_conformance.cli import main
from layout_conformance.config.load import load_config
from layout_conformance.config.model import Options
from layout_conformance.running.runner import Suite
from layout_conformance.selftest.specimen import in_process


def run_subject(folder, role, function, formats, *, keys="", top="", only="", **options):
    """The verdict of each case whose id contains `only`."""
    path = folder / "layout-conformance.toml"
    table = f'[subjects.s]\nrole = "{role}"\npython = "unused:unused"\nformats = {json.dumps(formats)}'
    path.write_text(f"{top}\n{table}\n{keys}")
    config = load_config(path)
    suite = Suite(config, Options(**options), {"s": in_process(config.subjects["s"], function)})
    verdicts = {case.id: suite.run(case) for case in suite.cases if only in case.id}
    assert verdicts
    return verdicts


def faults_of(verdicts):
    return {v.diagnosis.fault if v.diagnosis else v.message for v in verdicts.values() if v.outcome != "passed"}


def random_tensor(format, shape, seed=0):
    """A format's name or type id, a shape, and random bytes with one axis for each of the shape's, and one more."""
    elements, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]
    data = np.random.default_rng([seed, math.prod(shape)]).bytes(math.prod(shape) // elements * size)
    return format, shape, np.frombuffer(data, np.uint8).reshape(*shape[:-1], shape[-1] // elements, size)


def small_model():
    return {
        "token_embd.weight": random_tensor("Q8_0", (16, 96)),
        "blk.0.norm.weight": random_tensor("F32", (96,)),
        "blk.0.router.weight": random_tensor("F16", (3, 96)),
        "blk.0.attn.weight": random_tensor("Q4_0", (24, 160)),
        "blk.0.experts.weight": random_tensor("Q4_K", (3, 16, 768)),
        "blk.0.ids": random_tensor("I32", (5,)),
    }


def with_bytes(tensor, change):
    return (*tensor[:2], np.ascontiguousarray(change(tensor[2])))


def swap_grid(blocks):
    """INPUT_BLOCK_MAJOR, without the kit: rule 3 of the contract."""
    return np.ascontiguousarray(blocks.swapaxes(-3, -2)).reshape(blocks.shape)


def in_kernel_order(tensors):
    moves = {name: len(t[1]) > 1 and t[0] not in ("F32", "F16", "I32") for name, t in tensors.items()}
    return {name: with_bytes(tensor, swap_grid) if moves[name] else tensor for name, tensor in tensors.items()}


def write_gguf(path, tensors, prepare=None, **options):
    writer = gguf.GGUFWriter(path, "test", **options)
    writer.add_token_list(["a", "größe", "<s>"])
    if prepare:
        prepare(writer)
    for name, (format, shape, data) in tensors.items():
        type_id = format if isinstance(format, int) else gguf.GGMLQuantizationType[format]
        writer.add_tensor(name, data.view(np.int8), shape, type_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def planar_engine(folder, version="1.0.0"):
    """The path of a contract with layouts of the kinds that the built-in one lacks."""
    segments = [{"field": "qs", "by": 4, "xor": 136}, {"field": "d"}]
    layouts = {
        "PLANAR": {"rows": 1, "planar": True},
        "PLANAR_COLUMNS": {"rows": "all", "planar": True},
        "COLUMN_TILES": {"rows": "all", "formats": {"Q4_0": segments}},
        "PAIRS": {"rows": 2},
    }
    path = folder / f"engine-{version}.json"
    path.write_text(
        json.dumps({"schema_version": 1, "name": "e", "version": version, "extends": ">=1", "layouts": layouts})
    )
    load_contract(path)
    return path


def cli(*arguments):
    result = CliRunner().invoke(main, [str(each) for each in arguments], catch_exceptions=False)
    assert "Traceback" not in result.output, result.output
    return result


def audit(source, converted, *options, layout="INPUT_BLOCK_MAJOR"):
    """The exit code, and each tensor's row of the JSON report."""
    result = cli("audit", source, converted, "--layout", layout, "--json", *options)
    return result.exit_code, {row["name"]: row for row in json.loads(result.stdout)["tensors"]}


def statuses(rows):
    return {name: row["status"] for name, row in rows.items() if row["status"] != "as-declared"}
