"""`audit`, on files that were converted without the kit."""

import io
import json
import sys

import numpy as np
import pytest
import safetensors.numpy

from checkpoint_files import (
    audit,
    cli,
    in_kernel_order,
    random_tensor,
    small_model,
    statuses,
    swap_grid,
    with_bytes,
    write_gguf,
)
from contract_fixtures import PackedWeight, load_contract
from layout_conformance.cli import main
from layout_conformance.models.checkpoints import comparison, matrices

ATTENTION, EXPERTS, ROUTER = "blk.0.attn.weight", "blk.0.experts.weight", "blk.0.router.weight"
MODEL = small_model()
MOVED = in_kernel_order(MODEL)


@pytest.fixture(params=["whole", "in windows"])
def check(request, tmp_path, monkeypatch):
    if request.param == "in windows":
        monkeypatch.setattr(matrices, "WINDOW_BYTES", 60)
        monkeypatch.setattr(matrices, "MAX_WINDOW_BYTES", 1500)
        monkeypatch.setattr(comparison, "BAND_BYTES", 200)
        monkeypatch.setattr(matrices, "WINDOW_ROWS", 5)

    def run(converted, *options, source=MODEL, **keywords):
        paths = write_gguf(tmp_path / "source.gguf", source), write_gguf(tmp_path / "converted.gguf", converted)
        return audit(*paths, *options, **keywords)

    return run


def flipped(*places):
    def change(blocks):
        blocks = blocks.copy()
        for place in places:
            blocks[place] ^= 1
        return blocks

    return change


def tiled(blocks):
    return PackedWeight("Q4_0", "ROW_MAJOR", (24, 160), blocks).to_layout("GGML_4X8").data


def but_expert_1(blocks):
    return np.stack([swap_grid(blocks[0]), blocks[1], swap_grid(blocks[2])])


# The tensor, what the converter did to its source's bytes, the status, and words of the message.
FAULTS = {
    "unmoved": (ATTENTION, lambda b: b, "wrong-layout", "in ROW_MAJOR, not INPUT_BLOCK_MAJOR"),
    "tiled": (ATTENTION, tiled, "wrong-layout", "in GGML_4X8"),
    "twice": (ATTENTION, lambda b: swap_grid(swap_grid(b)), "permuted-twice", "twice"),
    "swapped": (
        ATTENTION,
        lambda b: swap_grid(b.reshape(5, 24, -1)),
        "swapped-grid",
        "rows and blocks per row exchanged",
    ),
    "experts swapped": (EXPERTS, lambda b: swap_grid(b.reshape(3, 3, 16, -1)), "swapped-grid", "exchanged"),
    "experts twice": (EXPERTS, lambda b: swap_grid(swap_grid(b)), "permuted-twice", "twice"),
    "experts together": (EXPERTS, lambda b: swap_grid(b.reshape(48, 3, -1)), "wrong-layout", "one matrix of 48 rows"),
    "one expert": (EXPERTS, but_expert_1, "wrong-layout", "1 of its 3 experts (1) are in ROW_MAJOR"),
    "floats moved": (ROUTER, swap_grid, "wrong-layout", "in INPUT_BLOCK_MAJOR, not ROW_MAJOR"),
    "bits": (
        EXPERTS,
        lambda b: swap_grid(flipped((1, 7, 0, 0), (1, 6, 2, 5), (2, 15, 2, 143))(b)),
        "corrupt",
        "3 of 144 blocks differ; the first is at expert 1, row 6, block 2, in the field `scales`",
    ),
    "last bit": (ATTENTION, lambda b: flipped((-1, -1, -1))(swap_grid(b)), "corrupt", "row 23, block 4"),
    "noise": (ATTENTION, lambda b: ~b, "corrupt", "120 of 120 blocks"),
    "vector": ("blk.0.norm.weight", flipped((95, 3)), "corrupt", "row 0, block 95"),
    "integers": ("blk.0.ids", flipped((2, 1)), "corrupt", "byte 9 "),
}


def test_a_right_conversion_holds(check):
    code, rows = check(MOVED)
    assert (code, statuses(rows), len(rows)) == (0, {}, len(MODEL))


@pytest.mark.parametrize("fault", FAULTS)
def test_one_bad_tensor_is_found_and_named(check, fault):
    name, change, status, words = FAULTS[fault]
    code, rows = check({**MOVED, name: with_bytes(MODEL[name], change)})
    assert (code, statuses(rows)) == (1, {name: status})
    assert words in rows[name]["message"]


def test_wrong_labels_and_sizes(check):
    data = MOVED[ATTENTION][2]
    for tensor, status in [
        (("IQ4_NL", (24, 160), data), "mislabelled"),
        (("Q4_0", (160, 24), data), "mislabelled"),
        (("Q4_0", (40, 96), data), "mislabelled"),
        (("Q4_0", (23, 160), data[:23]), "corrupt"),
    ]:
        code, rows = check({**MOVED, ATTENTION: tensor})
        assert (code, statuses(rows)) == (1, {ATTENTION: status})
    assert check({**MOVED, ATTENTION: ("I8", (data.size,), data)})[0] == 0
    assert check({**MOVED, ATTENTION: (1000, (24, 160), data)})[0] == 0


def test_grids_that_hide_the_layout(check):
    source = {
        "one block": random_tensor("Q4_0", (6, 32)),
        "one row": random_tensor("Q4_0", (1, 96)),
        "zeros": with_bytes(random_tensor("Q4_0", (4, 96)), np.zeros_like),
        "square": random_tensor("Q4_0", (3, 96)),
    }
    code, rows = check(in_kernel_order(source), source=source)
    assert (code, statuses(rows)) == (0, dict.fromkeys(["one block", "one row", "zeros"], "cannot-tell"))
    assert "moving it twice gives the same" in check(source, source=source)[1]["square"]["message"]


def test_overrides(check):
    converted = {**MOVED, "token_embd.weight": MODEL["token_embd.weight"], ROUTER: with_bytes(MODEL[ROUTER], swap_grid)}
    assert set(statuses(check(converted)[1])) == {"token_embd.weight", ROUTER}
    assert check(converted, "--override", "token_embd.*=row_major", "--override", "*=INPUT_BLOCK_MAJOR")[0] == 0


def test_an_unknown_type_is_reported_and_the_rest_are_checked(check):
    odd = {"odd": (99, (2, 64), np.ones(40, np.uint8))}
    code, rows = check(odd | MOVED, source=odd | MODEL)
    assert (code, statuses(rows), rows["odd"]["type"]) == (2, {"odd": "unchecked"}, "type 99")
    assert check(odd | MODEL, source=odd | MODEL)[0] == 1
    assert check(odd | MOVED, "--skip", "odd", source=odd | MODEL)[0] == 0


def test_renamed_tensors_in_sharded_safetensors_under_any_dtype(tmp_path):
    source, index = write_gguf(tmp_path / "source.gguf", MODEL), tmp_path / "model.safetensors.index.json"
    files = {}
    for number, (name, (_, _, data)) in enumerate(MOVED.items()):
        name, array = name.replace("blk.0.", "layers/0/"), data.reshape(-1).view(["u1", "f2", "i4"][number % 3])
        files[name] = f"{number}.safetensors"
        safetensors.numpy.save_file({name: array}, tmp_path / files[name])
    index.write_text(json.dumps({"weight_map": files}))
    code, rows = audit(source, index)
    assert (code, rows[ATTENTION]["status"], rows["layers/0/attn.weight"]["status"]) == (1, "missing", "extra")
    code, rows = audit(source, index, "--rename", "blk.*.*=layers/*/*")
    assert (code, statuses(rows)) == (0, {})


def test_split_models(tmp_path):
    write_gguf(tmp_path / "a.gguf", MODEL, split_max_tensors=2, small_first_shard=True)
    write_gguf(tmp_path / "b.gguf", {**MOVED, EXPERTS: MODEL[EXPERTS]}, split_max_tensors=4)
    paths = tmp_path / "a-00002-of-00004.gguf", tmp_path / "b-00001-of-00002.gguf"
    code, rows = audit(*paths)
    assert (code, statuses(rows), len(rows)) == (1, {EXPERTS: "wrong-layout"}, len(MODEL))
    (tmp_path / "a-00004-of-00004.gguf").unlink()
    result = cli("audit", *paths, "--layout", "INPUT_BLOCK_MAJOR")
    assert (result.exit_code, "a-00004-of-00004.gguf: there is no such file" in result.output) == (2, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--layout", "INPUT_MAJOR"], "did you mean 'INPUT_BLOCK_MAJOR'"),
        (["--override", "output.*=ROW_MAJOR"], "matches no tensor"),
        (["--override", "blk.*"], "PATTERN=LAYOUT"),
        (["--rename", "blk.*=layers"], "same number of `*`"),
        (["--skip", "*"], "no tensor to check"),
        (["--layout", "GGML_8X4", "--override", "*.experts.*=ROW_MAJOR"], "no tensor can take the layout"),
    ],
)
def test_options_that_would_check_nothing_are_refused(tmp_path, options, message):
    path = write_gguf(tmp_path / "m.gguf", MODEL)
    result = cli("audit", path, path, "--layout", "INPUT_BLOCK_MAJOR", *options)
    assert (result.exit_code, message in result.output) == (2, True)


def test_names_stay_text(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", {"../\x1b[2J\nholds: all": MODEL[ATTENTION]})
    assert cli("audit", path, path, "--layout", "INPUT_BLOCK_MAJOR").output.splitlines() == [
        r"wrong-layout    ../\x1b[2J\nholds: all (Q4_0 [24, 160]): it is in ROW_MAJOR, not INPUT_BLOCK_MAJOR",
        f"violation: 1 wrong-layout (INPUT_BLOCK_MAJOR, contract {load_contract().version})",
    ]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_the_progress_bar_is_only_for_a_terminal(tmp_path, monkeypatch, is_terminal):
    path, stderr = str(write_gguf(tmp_path / "m.gguf", MODEL)), io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    with pytest.raises(SystemExit, match="0"):
        main(["audit", path, path, "--layout", "ROW_MAJOR"])
    assert ("B/s" in stderr.getvalue()) == is_terminal


def test_a_tile_with_one_thing_changed_is_a_wrong_layout(tmp_path):
    tensor = random_tensor("Q4_0", (8, 96))
    tiles = tensor[2].reshape(2, 4, 3, 18).swapaxes(1, 2)  # [group, column, row, byte]
    codes = tiles[..., 2:].reshape(2, 3, 4, 4, 4).swapaxes(2, 3).reshape(2, 3, -1)
    original = write_gguf(tmp_path / "original.gguf", {"w": tensor})
    for xor, status in ((0x88, "as-declared"), (0, "wrong-layout")):
        data = np.concatenate([tiles[..., :2].reshape(2, 3, -1), codes ^ xor], axis=2)
        converted = write_gguf(tmp_path / f"{xor}.gguf", {"w": (*tensor[:2], data)})
        row = audit(original, converted, layout="GGML_4X4")[1]["w"]
        assert row["status"] == status
    assert row["message"] == "it is in tiles of (`d`, `qs` by 4), not GGML_4X4 (`d`, `qs` by 4 xor 0x88)"
