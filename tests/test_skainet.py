"""The example contract for SKaiNET agrees with bytes worked out by hand from that engine's source."""

import numpy as np
import pytest

from bundle_tools import EXAMPLES
from child_projects import outcomes, run_cases
from contract_fixtures import PackedWeight, load_contract

FOLDER = EXAMPLES / "skainet"
CONTRACT = load_contract(FOLDER / "contract.json")
BLOCK_BYTES = {"Q4_0": 18, "Q5_0": 22, "Q5_1": 24, "Q8_0": 34, "Q4_K": 144, "Q5_K": 176, "Q6_K": 210}


def test_bitnet_codes_run_across_rows_and_the_scale_follows_them():
    # The nine codes 0 1 2 2 | 0 0 1 2 | 2, lowest bits first, and then 0.75 as a float32.
    codes = np.array([0b10_10_01_00, 0b10_01_00_00, 0b00_00_00_10], np.uint8)
    tensors = {"codes": codes, "scale": np.array(0.75, np.float32)}
    weight = PackedWeight("BITNET_B1_58", "CHECKPOINT", (3, 3), tensors, contract=CONTRACT)
    assert weight.data.tobytes().hex(" ") == "a4 90 02 00 00 40 3f"
    assert weight.decode().tolist() == [[-0.75, 0, 0.75], [0.75, -0.75, -0.75], [0, 0.75, 0.75]]


@pytest.mark.parametrize(("format", "size"), BLOCK_BYTES.items())
def test_each_kernel_reads_a_block_at_its_index_times_out_plus_its_row(format, size):
    interface = CONTRACT.interfaces[f"matmul{format.replace('_K', 'K')}"]
    assert (interface.role, list(interface.formats)) == ("matmul", [format])
    numbered = np.repeat(np.arange(6, dtype=np.uint8), size)  # two rows of three blocks
    weight = PackedWeight(format, "ROW_MAJOR", (2, 3 * CONTRACT.format(format).elements), numbered, contract=CONTRACT)
    assert weight.to_layout(interface.layout).data.tolist() == np.repeat([0, 3, 1, 4, 2, 5], size).tolist()


def test_the_stand_in_reads_back_right_through_every_interface():
    verdicts = run_cases(FOLDER / "layout-conformance.toml", "/implements/", "/narrow/")
    assert outcomes(verdicts) == {"passed"}
    assert {name.partition("/")[0] for name in verdicts} == set(CONTRACT.interfaces)
