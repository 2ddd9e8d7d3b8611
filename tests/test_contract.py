"""An engine's own formats and layouts."""

import copy
import json

import numpy as np
import pytest

from contract_fixtures import ContractError, PackedWeight, load_contract

ENGINE = {
    "schema_version": 1,
    "name": "engine",
    "version": "0.1.0",
    "extends": ">=1.0,<2",
    "formats": {
        "P2": {
            "elements": 8,
            "bytes": 4,
            "fields": {"qs": {"offset": 0, "bytes": 2}, "d": {"offset": 2, "bytes": 2}},
            "scale": {"field": "d", "type": "bf16"},
            "codes": {"planes": [{"field": "qs", "width": 2, "run": 1}], "table": [-1.5, -0.5, 0.5, 1.5]},
        }
    },
    "layouts": {
        "SPLIT": {"rows": 1, "planar": True, "formats": {"P2": [{"field": "d"}, {"field": "qs"}]}},
        "PAIRS": {"rows": 2},
    },
    "interfaces": {"matmul": {"role": "matmul", "formats": ["P2", "q4_0"], "layout": "pairs"}},
}


def load(tmp_path, path=(), value=None):
    document = table = copy.deepcopy(ENGINE)
    for key in path[:-1]:
        table = table[key]
    if path:
        table[path[-1]] = value
    (tmp_path / "c.json").write_text(json.dumps(document, indent=1), encoding="utf-8-sig", newline="\r\n")
    return load_contract(tmp_path / "c.json")


def test_own_format_and_layouts_by_hand(tmp_path):
    contract = load(tmp_path)
    block = bytes([0b11100100, 0b00000011, 0x00, 0x40])
    values = PackedWeight("P2", "ROW_MAJOR", (1, 8), block, contract=contract).decode()
    assert values.tolist() == [[-3, -1, 1, 3, 3, -3, -3, -3]]
    weight = PackedWeight("P2", "ROW_MAJOR", (2, 16), np.arange(16, dtype=np.uint8), contract=contract)
    assert weight.to_layout("SPLIT").data.tolist() == [2, 3, 6, 7, 10, 11, 14, 15, 0, 1, 4, 5, 8, 9, 12, 13]
    assert weight.to_layout("PAIRS").data[::4].tolist() == [0, 8, 4, 12]
    assert contract.interfaces["matmul"].formats == ("P2", "Q4_0")


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("formats.P2.fields.d", {"offset": 1, "bytes": 2}, "formats.P2: fields 'qs' and 'd' overlap at byte 1"),
        ("formats.P2.fields.d", {"offset": 3, "bytes": 2}, "bytes 2 to 2 are not covered"),
        ("formats.P2.bytes", 6, "bytes 4 to 5 are not covered"),
        ("formats.P2.bytes", 3, "past the block's 3 bytes"),
        ("formats.P2.bytes", 4.0, "not of type 'integer'"),
        ("formats.P2.elements", 16, "the codes hold 8 values"),
        ("formats.P2.scale.field", "qs", "read as two things"),
        ("formats.P2.scale.field", "dd", "did you mean 'd'"),
        ("formats.P2.codes.table", [1, 2], "2 entries for 4 codes"),
        ("formats.P2.codes.table", [1, 2, 3, float("nan")], "NaN"),
        ("formats.P2.codez", {}, "did you mean 'codes'"),
        ("formats.q4_0", ENGINE["formats"]["P2"], "already defined"),
        ("layouts.SPLIT.formats.P2", [{"field": "qs"}], "'d' is left out, so the layout loses data"),
        ("layouts.SPLIT.formats.P2", [{"field": "qs"}, {"field": "d"}, {"field": "d"}], "more than once"),
        ("layouts.SPLIT.formats.P2", [{"field": "qs", "by": 3}, {"field": "d"}], "does not divide"),
        ("interfaces.matmul.layout", "SPLIT", "SPLIT is not defined for Q4_0"),
        ("extends", ">=2", "extends: the contract contract-fixtures is at 1[.0-9]*, outside"),
        ("version", "1.0", "version"),
        ("schema_version", 2, "upgrade"),
    ],
)
def test_a_description_that_cannot_work_is_refused(tmp_path, path, value, message):
    with pytest.raises(ContractError, match=message) as caught:
        load(tmp_path, path.split("."), value)
    assert "c.json" in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "not valid JSON"), ('{"a": 1, "a": 2}', "twice"), ("[" * 10**5, "not valid JSON"), (" " * 2**21, "at most")],
    ids=["cut", "repeated key", "deep", "huge"],
)
def test_bad_json_is_refused(tmp_path, text, message):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(ContractError, match=message):
        load_contract(tmp_path / "c.json")
