"""A crash, a quantizer's fault and a loader's are saved with all that is needed to repeat them."""

import json

import gguf
import numpy as np
import pytest

from checkpoint_files import cli
from layout_conformance.reports.reproduction import write_reproduction
from subjects import CONTRACT, suite


@pytest.fixture
def saved(tmp_path):
    """The manifest and arrays of the first case with `only` in its id."""

    def save(run, only=""):
        case = next(each for each in run.cases if only in each.id)
        folder = write_reproduction(tmp_path, case, run.run(case), CONTRACT, run.revision)
        assert cli("bundle", "verify", folder).exit_code == 0
        manifest = json.loads((folder / "manifest.json").read_bytes())
        arrays = manifest["failure"]["arrays"].items()
        return (
            folder,
            manifest,
            {name: np.fromfile(folder / a["path"], a["dtype"]).reshape(a["shape"]) for name, a in arrays},
        )

    return save


@pytest.mark.parametrize("only", ["dense/", "range/"])
def test_a_crash_is_saved_with_what_the_kernel_was_given(saved, only):
    seen = []

    def kernel(weight, x):
        seen.extend([weight.data.copy(), x.copy()])
        raise RuntimeError("no")

    folder, manifest, arrays = saved(suite("matmul", kernel, "Q4_0", layout="INPUT_BLOCK_MAJOR"), only)
    assert (manifest["failure"]["outcome"], manifest["failure"]["layout"]) == ("error", "INPUT_BLOCK_MAJOR")
    assert np.array_equal(arrays["given"], seen[0])
    assert np.array_equal(
        np.fromfile(folder / manifest["cases"][0]["activations"], "<f4")[: seen[1].size], seen[1].ravel()
    )


def test_a_wrong_quantizer_is_saved_with_its_input_and_its_bytes(saved):
    def quantize(values, _format):
        return gguf.quantize(values / 2, gguf.GGMLQuantizationType.Q8_0)

    _, manifest, arrays = saved(suite("quantize", quantize, "Q8_0"))
    assert manifest["failure"]["diagnosis"]["fault"] == "constant-factor"
    assert np.array_equal(arrays["actual"], quantize(arrays["values"], "Q8_0").ravel())
    assert (np.abs(arrays["decoded"] - arrays["values"]) > arrays["bounds"]).any()


def test_a_loader_is_saved_with_its_file(saved):
    folder, manifest, _ = saved(suite("load", lambda path, name: 1 / 0, "Q4_0"), "metadata/")
    reader = gguf.GGUFReader(folder / manifest["failure"]["arrays"]["file"]["path"])
    assert "blk.1.weight" in [tensor.name for tensor in reader.tensors]
