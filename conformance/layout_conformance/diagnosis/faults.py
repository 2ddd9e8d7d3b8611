"""What each fault id means, and what to do about it. checks.py has the ways in which they are recognised."""

from dataclasses import dataclass
from typing import Any

from ..running.trial.case import Diagnosis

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
    9: "A weight of several tensors means what its family's description says, and padding means nothing.",
}


@dataclass(frozen=True)
class Fault:
    meaning: str
    fix: str
    rule: int | None


_EXPLAIN = "`layout-conformance explain FORMAT`"

FAULTS = {
    "subnormal-scale": Fault(
        "Subnormal or zero scales are flushed or misread.",
        "An fp16 with exponent 0 is mantissa · 2^-24. Also look for flush-to-zero, which -ffast-math turns on.",
        8,
    ),
    "unwritten-rows": Fault(
        "Some rows of the weight give no output.",
        "Handle the rows that remain after the last whole tile or thread share, and count rows in a wide integer.",
        5,
    ),
    "dropped-blocks": Fault(
        "Some blocks of a row are left out.",
        "Handle the blocks that remain after the unrolled loop.",
        5,
    ),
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
        "The bytes are decoded as another format.",
        "Check the table from GGUF type id or name to decoder.",
        8,
    ),
    "constant-factor": Fault(
        "Every value is off by one factor.",
        "Look for a factor applied twice or never, such as the half that goes with a doubled FP4 table.",
        8,
    ),
    "field-offset": Fault(
        "A field is read from the wrong bytes of the block.",
        f"Check the struct's order and padding against {_EXPLAIN}.",
        8,
    ),
    "misplaced-rows": Fault(
        "A row of the weight gets the result of another: rows are exchanged, shifted or repeated.",
        "Check the row's index in a tile or a thread's share, and the width of the integer that holds it.",
        5,
    ),
    "double-counted": Fault(
        "Part of a row is added in more than once.",
        "Make the parts of a split row, or the unrolled loop and its tail, meet without overlap.",
        5,
    ),
    "misplaced-blocks": Fault(
        "Blocks or their codes come from the wrong place, or meet the wrong part of `x`, in no known layout.",
        "Check the strides between blocks and between rows, and that the weight and `x` advance together.",
        4,
    ),
    "scale-sign": Fault(
        "A negative scale, min or sub-scale loses its sign.",
        "Keep fp16's sign bit, and read int8 as signed.",
        8,
    ),
    "code-order": Fault(
        "The right codes end up at the wrong elements of their block or packed words.",
        f"A byte's codes belong to elements a run apart, seldom to neighbours. See {_EXPLAIN}.",
        8,
    ),
    "ignored-bits": Fault(
        "Some stored bits of a block have no effect on the result.",
        f"Check the masks, the shifts and the loop over a block's bytes against {_EXPLAIN}.",
        8,
    ),
    "high-bits": Fault(
        "The low bits of each code are right, and the high bits are not.",
        f"The high plane has a width and run of its own. See {_EXPLAIN}.",
        8,
    ),
    "wrong-offset": Fault(
        "What is added to the scaled codes is wrong or missing: a min, a bias, or the sum of `x` that it multiplies.",
        f"Check the bias and the min's sign against {_EXPLAIN}, and the type and range of each block's sum of `x`.",
        8,
    ),
    "codebook": Fault(
        "Entries of the value table are wrong.",
        "Generate the table instead of retyping it.",
        8,
    ),
    "code-values": Fault(
        "A code stands for the wrong number, wherever it occurs.",
        f"Check whether the codes are signed, and how they are widened, against {_EXPLAIN}.",
        8,
    ),
    "wrong-scale": Fault(
        "The codes are right, and the scale that multiplies them is not.",
        "Load each block's own scale, and check its conversion for every exponent.",
        8,
    ),
    "sub-scales": Fault(
        "The codes and the block's scale are right, and a sub-block's scale or min is not.",
        f"Check the top bits, the bias and the later sub-blocks against {_EXPLAIN}.",
        8,
    ),
    "miswired-bits": Fault(
        "Some stored bits move other elements than the format says, or move them by another amount.",
        f"Hold the indices, masks and shifts of those bits against {_EXPLAIN}.",
        8,
    ),
    "zero-point": Fault(
        "The codes and scales are right, and the zero point that is taken from the codes is not.",
        f"GPTQ v1 stores the zero point less one, and v2 stores it as it is. An absent one is not 0. See {_EXPLAIN}.",
        9,
    ),
    "zero-order": Fault(
        "The right zero points end up with the wrong rows or groups.",
        f"Zero points are packed in an order of their own. See {_EXPLAIN}.",
        9,
    ),
    "scale-order": Fault(
        "The right scales end up with the wrong rows or groups.",
        f"Check which way the scales' tensor lies, and any permutation or swizzle of it, against {_EXPLAIN}.",
        9,
    ),
    "group-index": Fault(
        "Some columns get the scale and zero point of another group.",
        "Take a column's group from `g_idx` where there is one, and the group size from the format, not from shapes.",
        9,
    ),
    "global-scale": Fault(
        "What scales the scales, for a whole tensor or for many groups, is left out or applied the wrong way.",
        f"It multiplies in some dialects and divides in others. See {_EXPLAIN}.",
        9,
    ),
    "ragged-edge": Fault(
        "A weight is wrong only at shapes that have a partial group or tile, or padding.",
        "Round sizes up where the format does, and stop at the last real element. If such shapes are not meant to "
        "work, declare `in_multiple` or `rows_multiple`.",
        9,
    ),
    "wrong-tensors": Fault(
        "A result lacks a tensor of its format, or has one of another name, dtype or shape.",
        f"Return just the tensors that {_EXPLAIN} lists.",
        9,
    ),
    "layout-mismatch": Fault(
        "Two declarations disagree: a converter and what it feeds, or a subject and its interface.",
        "Make the converter write what the other side reads. If an interface changed, its contract needs a major bump.",
        4,
    ),
    "batch-rows": Fault(
        "A row of `x` that is right alone is wrong inside a batch.",
        "Look at all that the path for a batch indexes by row or shares among rows, and the path for one row does not.",
        5,
    ),
    "activation-scale": Fault(
        "A block of activations gets the wrong scale: another block's or token's, or one that does not fit its peak.",
        "Take the peak of `abs(x)` over the whole block, and multiply each block's sum by its own scale.",
        5,
    ),
    "activation-rounding": Fault(
        "Activations are not rounded to the nearest code, but down, toward zero or more coarsely.",
        "Round to the nearest. A cast cuts toward zero, and adding 0.5 first is wrong for negative values.",
        5,
    ),
    "activation-values": Fault(
        "The weights are read right, and are multiplied by other activations than the kernel was given.",
        "Check how `x` is converted: its sign, its clamp, and any test that skips some of it.",
        5,
    ),
    "activation-range": Fault(
        "A kernel is wrong for activations of a size that `activation_range` promises: by default, 2⁻⁸ to 2⁸.",
        "Look for a clamp, a scale or a sum kept in fp16, or a guard against zero that is too wide. If the limit is "
        "meant, declare `activation_range`.",
        5,
    ),
    "input-scale": Fault(
        "A kernel's calibrated `input_scale` is left out, applied twice or applied the wrong way.",
        "The codes are `x / input_scale`, and the result is multiplied by it once. It is no reciprocal.",
        5,
    ),
    "wrong-bias": Fault(
        "A kernel's `bias` is left out, added more than once, scaled, or added to another output.",
        "Add `bias[o]` to output `o` once, after the scales and after the parts of a split row are added up.",
        5,
    ),
    "overflow": Fault(
        "A product or a sum overflows or saturates its type: small terms are right, and large ones are not.",
        "Widen sooner. Two products of 8-bit codes can fill an int16, and fp16 ends at 65,504.",
        5,
    ),
    "nan-from-zeros": Fault(
        "Zeros, or values so small that they underflow, give NaN or infinity.",
        "Guard the division by a block's peak or scale, and test the divisor itself.",
        5,
    ),
    "not-finite": Fault(
        "Some results are NaN or infinite, though the inputs and the right results are finite.",
        "Look for a division by zero, a scale read from the wrong bytes, or a NaN that marks output as not yet set.",
        5,
    ),
    "not-linear": Fault(
        "The result is no plain product: something is added to it, or a function is applied to it.",
        "Turn off the fused bias, clamp or activation, and start each sum from zero.",
        5,
    ),
    "undeclared-rounding": Fault(
        "The subject rounds its weights, activations or results more coarsely than it declares.",
        "Keep that step in float32. If one declaration would cover every failure, the summary of a whole run says so.",
        5,
    ),
    "stale-activations": Fault(
        "The result depends on the activations of an earlier call.",
        "An address does not identify `x`. Convert it in every call, and clear any scratch that is only partly filled.",
        5,
    ),
    "accumulates": Fault(
        "Results are added to what the output, or an accumulator, held before.",
        "Assign to the output, and start each sum from zero.",
        5,
    ),
    "unwritten-memory": Fault(
        "Part of the result comes from memory that this call never set.",
        "Write every element of the output, and clear scratch buffers before adding to them.",
        5,
    ),
    "reads-past-end": Fault(
        "Bytes outside the weight or the activations are read: they change the result, or an unmapped page crashes it.",
        "Stop at the last block. Padding with zeros does not help, since zero times NaN is NaN.",
        5,
    ),
    "out-of-bounds": Fault(
        "The subject writes outside its output, or misapplies an offset or a stride.",
        "Store only the valid rows of a partial tile, and apply the offsets and strides.",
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
    "quantizer-scale": Fault(
        "A quantizer stores a scale or min that does not fit its block, or not the one that it made the codes with.",
        "Take the extremes of the whole block and of no other, and make the codes with the scale that is stored.",
        8,
    ),
    "clipping": Fault(
        "A quantizer gets a block's extreme values wrong: it clamps them too soon, or lets their codes wrap round.",
        f"Clamp to the format's first and last code. See {_EXPLAIN}.",
        8,
    ),
    "quantizer-rounding": Fault(
        "A quantizer takes a neighbour of the nearest code.",
        "Round to the nearest. A cast cuts toward zero, and adding 0.5 first is wrong for negative values.",
        8,
    ),
    "reserved-code": Fault(
        "A quantizer writes a code that the contract reserves, on which kernels disagree.",
        f"Scale and clamp to the other codes, such as -127 to 127. See {_EXPLAIN}.",
        8,
    ),
    "block-sums": Fault(
        "A quantizer writes the right scale and codes, and a wrong sum of them, such as Q8_1's `s` or Q8_K's `bsums`.",
        f"Add up the codes as they are stored, with their signs, after rounding and clamping. See {_EXPLAIN}.",
        8,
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
    "wrong-tensor": Fault(
        "A loader returns another tensor of the file.", "Compare whole names, not a prefix or a part of one.", None
    ),
    "metadata": Fault(
        "A key of the file's metadata makes a loader fail, though the tensor does not depend on it.",
        "Step over a value of every GGUF type by its real size. An array may hold strings or arrays.",
        None,
    ),
    "wrong-expert": Fault(
        "A row of `x` is multiplied by another expert than its id names.",
        "Keep ids in 32 bits, step through them by `k` for each row, and undo any sorting by expert.",
        None,
    ),
    "missed-experts": Fault(
        "Some experts, or some of a row's choices, give no output.",
        "Go through every expert and all `k` choices. An expert may get no row, every row, or one row twice.",
        None,
    ),
    "later-experts": Fault(
        "The first expert of a stack is read right, and the others are not.",
        "Each expert is a whole weight in the layout. Step over it in every tensor, and repack each on its own.",
        None,
    ),
    "wrong-part": Fault(
        "A shard or a fusion has other rows or columns than its own, or too few or too many.",
        "Rank `r` has `size / world` rows or columns, from `r · size / world` on. A fusion has every row of each part.",
        None,
    ),
    "uneven-cut": Fault(
        "A shard takes a cut that leaves a rest, and its parts together are not the weight.",
        "Refuse a size that the world does not divide into whole blocks (ValueError), or give the rest to some rank.",
        1,
    ),
    "part-order": Fault(
        "The parts of a fusion are in another order than they were given in.",
        "Place each part by its index, not by when it is loaded, its name or its size.",
        None,
    ),
    "flat-buffer": Fault(
        "A buffer is cut or joined as one run of bytes, where the rows or columns are spread over it.",
        f"Cut or join each line of the array on its own. {_EXPLAIN} shows which axis is which.",
        None,
    ),
    "mismatched-tensors": Fault(
        "Some tensors of a weight are cut or joined rightly, and others not.",
        "Give scales and zero points the same cut as the codes, each along its own axis and in its own unit.",
        9,
    ),
    "changed-bytes": Fault(
        "Bytes that are only to be moved are changed, because they pass through a float type.",
        "Copy packed bytes as integers. As floats, some of them are NaN, which a copy or a clean-up may rewrite.",
        4,
    ),
    "missing-tensor": Fault(
        "An engine runs without a tensor of the model.",
        "Refuse a model if a tensor of the file is left over, or one of the engine is left unfilled.",
        None,
    ),
    "missing-scale": Fault(
        "An engine has a weight's codes without its scale, or leaves out a scale of the inputs or the cache.",
        "Rename a module's scales together with its weight, and refuse a model if one of them is left over.",
        None,
    ),
    "shared-scale": Fault(
        "Tensors that each have a scale of their own are given a single one.",
        "Keep a scale for each part of a fusion and for each expert, or round the codes again under the shared one.",
        None,
    ),
    "rope-order": Fault(
        "The rows of q or k are in the order of the other kind of RoPE.",
        "A llama in GGUF turns neighbouring rows. Qwen in GGUF, and every folder, turn the two halves of a head.",
        None,
    ),
    "norm-offset": Fault(
        "A norm's weights are off by 1.",
        "Only some architectures, such as Gemma, store them less 1. Add it for those alone, and once.",
        None,
    ),
    "ignored-setting": Fault(
        "An engine takes a default in place of a model's setting.",
        "Read the setting from the model. GGUF has no key for `norm_topk_prob`, which is always true of qwen3moe.",
        None,
    ),
    "unknown": Fault(
        "The result is wrong, and no known fault explains it.",
        f"Start from where it is wrong. {_EXPLAIN} shows the bytes, and --layout-repro DIR saves the inputs.",
        None,
    ),
}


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
