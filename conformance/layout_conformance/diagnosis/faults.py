"""The table of faults, and the record that names one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# The first sentence of each rule on the normative page.
RULES = {
    1: "A weight is logically [out, in], and whole blocks tile in.",
    2: "ROW_MAJOR keeps block (o, b) at index o * blocks_per_row + b.",
    3: "INPUT_BLOCK_MAJOR keeps block (o, b) at index b * out + o.",
    4: "The layout belongs to the value: every layout decodes to the same matrix, and converting to the layout that a "
    "value already has changes nothing.",
    5: "The primitive is y = x · Wᵀ, for each row of x on its own.",
    7: "A weight's bytes do not change while anyone holds the weight.",
    8: "A block's bytes mean what its format says.",
}


@dataclass(frozen=True)
class Fault:
    meaning: str
    fix: str
    rule: int | None


_EXPLAIN = "`layout-conformance explain FORMAT`"

FAULTS = {
    "wrong-layout": Fault(
        "The subject reads or writes another layout than it declares.",
        "Move the blocks, not just the shape label; or declare the layout that the code really uses.",
        4,
    ),
    "permuted-twice": Fault(
        "The blocks are moved twice: by the converter and again by the engine, or twice by one of them.",
        "Give the move one owner, and skip it when the weight is already in the target layout.",
        4,
    ),
    "layout-mismatch": Fault(
        "Two declarations disagree: a converter and what it feeds, or a subject and its interface.",
        "Make the converter write what the other side reads. If an interface changed, its contract needs a major bump.",
        4,
    ),
    "swapped-grid": Fault(
        "Rows and blocks per row are exchanged, or the grid is taken from GGUF's unreversed `ne`.",
        "The grid is `out` rows by `in / block_elements` blocks. Check the order of the arguments.",
        1,
    ),
    "wrong-float-codec": Fault(
        "A weight or scale is widened as the wrong 16-bit float.",
        "fp16 has 5 exponent bits and needs a real conversion. Only bf16 is a shift by 16.",
        8,
    ),
    "wrong-format": Fault(
        "The bytes are decoded as another format.", "Check the table from GGUF type id or name to decoder.", 8
    ),
    "code-order": Fault(
        "The right codes end up at the wrong elements of their block.",
        f"A byte's codes belong to elements a run apart, seldom to neighbours. See {_EXPLAIN}.",
        8,
    ),
    "high-bits": Fault(
        "The low bits of each code are right, and the high bits are not.",
        f"The high plane has a width and run of its own. See {_EXPLAIN}.",
        8,
    ),
    "sub-scales": Fault(
        "The codes and the block's scale are right, and a sub-block's scale or min is not.",
        f"Check the top bits, the bias and the later sub-blocks against {_EXPLAIN}.",
        8,
    ),
    "scale-sign": Fault(
        "A negative scale, min or sub-scale loses its sign.", "Keep fp16's sign bit, and read int8 as signed.", 8
    ),
    "subnormal-scale": Fault(
        "Subnormal or zero scales are flushed or misread.",
        "An fp16 with exponent 0 is mantissa · 2^-24. Also look for flush-to-zero, which -ffast-math turns on.",
        8,
    ),
    "field-offset": Fault(
        "A field is read from the wrong bytes of the block.",
        f"Check the struct's order and padding against {_EXPLAIN}.",
        8,
    ),
    "constant-factor": Fault(
        "Every value is off by one factor.",
        "Look for a factor applied twice or never, such as the half that goes with a doubled FP4 table.",
        8,
    ),
    "codebook": Fault("Entries of the value table are wrong.", "Generate the table instead of retyping it.", 8),
    "dropped-blocks": Fault(
        "Some blocks of a row are left out.", "Handle the blocks that remain after the unrolled loop.", 5
    ),
    "unwritten-rows": Fault(
        "Some rows of the weight give no output.",
        "Handle the rows that remain after the last whole tile or thread share, and count rows in a wide integer.",
        5,
    ),
    "batch-rows": Fault(
        "A row of `x` that is right alone is wrong inside a batch.",
        "Check the strides between batch rows, and the rows that remain after the last whole group.",
        5,
    ),
    "out-of-bounds": Fault(
        "The subject writes outside its output, or misapplies an offset.",
        "Store only the valid rows of a partial tile, and apply the offsets.",
        5,
    ),
    "stale-weight": Fault(
        "A weight gets the result of an earlier one.",
        "An address does not identify a weight. Make the cache hold its key, or drop the entry with the weight.",
        7,
    ),
    "changed-by-use": Fault(
        "Using a weight changes it.", "Repack into a new buffer, and keep the layout with the bytes.", 7
    ),
    "no-refusal": Fault(
        "A partial block or a short buffer is accepted, though the subject declares `guards`.",
        "Check that `in` is whole blocks and that the buffer holds them all. Refuse otherwise (ValueError).",
        1,
    ),
    "orientation": Fault(
        "A loader gives a tensor's axes in the wrong order.",
        "Reverse `ne` once, always. Never guess from the shape.",
        1,
    ),
    "file-offset": Fault(
        "A loader reads a tensor from the wrong place in the file.",
        "Round the header's end up to `general.alignment`, then add the tensor's own offset.",
        None,
    ),
    "expert-stride": Fault(
        "A loader reads an expert of a 3-D tensor from another expert's bytes.",
        "Expert `e` starts `e · out · row bytes` into the tensor.",
        2,
    ),
    "unknown": Fault(
        "The result is wrong, and no known fault explains it.",
        f"Start from where it is wrong. {_EXPLAIN} shows the bytes, and --layout-repro DIR saves the inputs.",
        None,
    ),
}


@dataclass(frozen=True)
class Diagnosis:
    """`message` reads on from the subject's name: "reads Q4_K as ROW_MAJOR, but ...".

    `details` is JSON. Known keys: `layout`, the one really used; `rule`, if not the fault's own; and `block_map`,
    `{"caption", "expected", "found"}`, with two grids of labels such as "1.2" (row 1, block 2) or "?".
    """

    fault: str
    message: str
    details: Mapping[str, Any] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        fault = FAULTS[self.fault]
        return {"fault": self.fault, "message": self.message, "rule": fault.rule, "fix": fault.fix, **self.details}
