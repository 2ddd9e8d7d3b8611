"""The table of faults."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..trial.case import Diagnosis
from ..trial.read_back import ReadBack
from . import block_order, calls, codes, gaps, scales, variations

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


Explanation = Callable[[ReadBack], Diagnosis | None]


@dataclass(frozen=True)
class Fault:
    meaning: str
    fix: str
    rule: int | None
    # The explanations that can give this name to a read-back, each with the most elements that it is worth trying on.
    # A fault that needs other evidence, such as a second call, has none.
    explanations: Mapping[Explanation, float] = field(default_factory=dict)


_EXPLAIN = "`layout-conformance explain FORMAT`"

_SMALL, _MEDIUM, _ANY = 1 << 16, 1 << 19, math.inf

# Explanations are tried in this order. After the gaps, which nothing else resembles, those that predict every value
# come before those that only fit a pattern.
FAULTS = {
    "unwritten-rows": Fault(
        "Some rows of the weight give no output.",
        "Handle the rows that remain after the last whole tile or thread share, and count rows in a wide integer.",
        5,
        {gaps.unwritten_rows: _ANY},
    ),
    "dropped-blocks": Fault(
        "Some blocks of a row are left out.",
        "Handle the blocks that remain after the unrolled loop.",
        5,
        {gaps.dropped_blocks: _ANY},
    ),
    "wrong-layout": Fault(
        "The subject reads or writes another layout than it declares.",
        "Move the blocks, not just the shape label; or declare the layout that the code really uses.",
        4,
        {block_order.wrong_layout: _ANY},
    ),
    "permuted-twice": Fault(
        "The blocks are moved twice: by the converter and again by the engine, or twice by one of them.",
        "Give the move one owner, and skip it when the weight is already in the target layout.",
        4,
        {block_order.misapplied_move: _ANY},
    ),
    "swapped-grid": Fault(
        "Rows and blocks per row are exchanged, or the grid is taken from GGUF's unreversed `ne`.",
        "The grid is `out` rows by `in / block_elements` blocks. Check the order of the arguments.",
        1,
        {block_order.misapplied_move: _ANY},
    ),
    "wrong-float-codec": Fault(
        "A weight or scale is widened as the wrong 16-bit float.",
        "fp16 has 5 exponent bits and needs a real conversion. Only bf16 is a shift by 16.",
        8,
        {variations.float_codec: _MEDIUM},
    ),
    "wrong-format": Fault(
        "The bytes are decoded as another format.",
        "Check the table from GGUF type id or name to decoder.",
        8,
        {variations.other_format: _SMALL},
    ),
    "constant-factor": Fault(
        "Every value is off by one factor.",
        "Look for a factor applied twice or never, such as the half that goes with a doubled FP4 table.",
        8,
        {scales.constant_factor: _MEDIUM},
    ),
    "field-offset": Fault(
        "A field is read from the wrong bytes of the block.",
        f"Check the struct's order and padding against {_EXPLAIN}.",
        8,
        {variations.field_offset: _MEDIUM},
    ),
    "scale-sign": Fault(
        "A negative scale, min or sub-scale loses its sign.",
        "Keep fp16's sign bit, and read int8 as signed.",
        8,
        {scales.scale_sign: _MEDIUM},
    ),
    "unknown": Fault(
        "The result is wrong, and no known fault explains it.",
        f"Start from where it is wrong. {_EXPLAIN} shows the bytes, and --layout-repro DIR saves the inputs.",
        None,
        {variations.block_stride: _SMALL, calls.not_linear: _MEDIUM, block_order.other_permutation: _MEDIUM},
    ),
    "code-order": Fault(
        "The right codes end up at the wrong elements of their block.",
        f"A byte's codes belong to elements a run apart, seldom to neighbours. See {_EXPLAIN}.",
        8,
        {codes.code_fault: _MEDIUM},
    ),
    "high-bits": Fault(
        "The low bits of each code are right, and the high bits are not.",
        f"The high plane has a width and run of its own. See {_EXPLAIN}.",
        8,
        {codes.code_fault: _MEDIUM},
    ),
    "codebook": Fault(
        "Entries of the value table are wrong.",
        "Generate the table instead of retyping it.",
        8,
        {codes.code_fault: _MEDIUM},
    ),
    "sub-scales": Fault(
        "The codes and the block's scale are right, and a sub-block's scale or min is not.",
        f"Check the top bits, the bias and the later sub-blocks against {_EXPLAIN}.",
        8,
        {scales.sub_scales: _MEDIUM},
    ),
    "layout-mismatch": Fault(
        "Two declarations disagree: a converter and what it feeds, or a subject and its interface.",
        "Make the converter write what the other side reads. If an interface changed, its contract needs a major bump.",
        4,
    ),
    "subnormal-scale": Fault(
        "Subnormal or zero scales are flushed or misread.",
        "An fp16 with exponent 0 is mantissa · 2^-24. Also look for flush-to-zero, which -ffast-math turns on.",
        8,
    ),
    "batch-rows": Fault(
        "A row of `x` that is right alone is wrong inside a batch.",
        "Check the strides between batch rows, and the rows that remain after the last whole group.",
        5,
    ),
    "activation-range": Fault(
        "A kernel is wrong for activations of a size that its `activation_range` promises.",
        "Look for a scale, a block's sum or an accumulator kept in fp16, or a guard against zero that is too wide.",
        5,
    ),
    "reserved-code": Fault(
        "A quantizer writes a code that the contract reserves, on which kernels disagree.",
        f"Scale and clamp to the other codes, such as -127 to 127. See {_EXPLAIN}.",
        8,
    ),
    "out-of-bounds": Fault(
        "The subject writes outside its output, or misapplies an offset.",
        "Store only the valid rows of a partial tile, and apply the offsets.",
        5,
    ),
    "accumulates": Fault(
        "Results are added to what the output, or an accumulator, held before.",
        "Assign to the output, and start each sum from zero.",
        5,
    ),
    "altered-input": Fault("The subject changes the activations or values that it is given.", "Work on a copy.", 5),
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
}

EXPLANATIONS = {explanation: most for fault in FAULTS.values() for explanation, most in fault.explanations.items()}


def diagnosis_json(diagnosis: Diagnosis | None) -> dict[str, Any] | None:
    if diagnosis is None:
        return None
    fault = FAULTS[diagnosis.fault]
    return {
        "fault": diagnosis.fault,
        "message": diagnosis.message,
        "rule": fault.rule,
        "fix": fault.fix,
        **diagnosis.details,
    }
