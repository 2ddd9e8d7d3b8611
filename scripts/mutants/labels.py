"""For each line of kernels.c, the fault ids that can be true of its mutants. They are model-labelled, from the source.

A line's mutants differ, so this is generous: it shows that a name points at the right step, not that it is the best.
"""

_ACTIVATIONS = {"activation-scale", "activation-rounding", "activation-values"}
_MEMORY = {"reads-past-end", "out-of-bounds", "unwritten-memory", "stale-activations", "not-finite"}
_CODES = {"code-order", "code-values", "ignored-bits", "miswired-bits"}
_PLACES = {"misplaced-blocks", "misplaced-rows", "wrong-layout", "swapped-grid", "dropped-blocks", "double-counted"}
_ARITHMETIC = {"constant-factor", "overflow", "undeclared-rounding", "not-linear", "not-finite", "nan-from-zeros"}
_NOTHING = {"unwritten-rows"}  # every result is zero, or left alone
_SUB_SCALES = {"sub-scales", "wrong-offset", "ignored-bits", "miswired-bits", "field-offset"}
_FITTING = {"quantizer-scale", "constant-factor", "scale-sign", "nan-from-zeros", "not-finite", "overflow"}
_CHOOSING = {"quantizer-rounding", "clipping", "code-values", "wrong-offset"}

_LABELS = {
    range(16, 24): _ACTIVATIONS | _ARITHMETIC | _MEMORY | _NOTHING | {"code-order"},
    (27, 28, 29, 61, 62, 63): _MEMORY | _PLACES | _NOTHING,
    (30, 64): _MEMORY | _NOTHING | {"batch-rows"},
    (31, 65): _ACTIVATIONS | _MEMORY | _PLACES | _CODES | _NOTHING | {"batch-rows"},
    (32, 66): _MEMORY | _NOTHING,
    (33, 67): _ARITHMETIC | _NOTHING,
    (34, 35, 68, 69): _MEMORY | _PLACES | _NOTHING,
    (36, 72, 73, 75, 76): _ARITHMETIC | {"wrong-offset"},
    (37, 38, 39, 74, 77, 78): _CODES | _MEMORY | _NOTHING | {"wrong-offset", "field-offset", "sub-scales"},
    (40, 79): _CODES | _ARITHMETIC | _MEMORY | _PLACES | {"activation-values", "wrong-offset"},
    (42, 85): _ARITHMETIC
    | _NOTHING
    | {"activation-scale", "wrong-scale", "wrong-offset", "dropped-blocks", "scale-sign"},
    (44, 87): _MEMORY | _NOTHING | {"batch-rows", "misplaced-rows"},
    (*range(52, 57), 70, 71): _SUB_SCALES | _MEMORY,
    (80, 83): _ARITHMETIC | _MEMORY | _SUB_SCALES,
    (82,): _ARITHMETIC | _SUB_SCALES,
    range(95, 99): _CHOOSING | {"quantizer-scale", "constant-factor", "sub-scales"},
    (102, 103, 120, 121): _MEMORY | _PLACES | _NOTHING,
    (*range(104, 111), *range(122, 141)): _FITTING | _MEMORY | {"sub-scales", "subnormal-scale", "misplaced-blocks"},
    (*range(111, 115), 142, 147, 148, 149): _CHOOSING | _CODES | _MEMORY | {"quantizer-scale", "constant-factor"},
    (141, *range(143, 147), *range(152, 156)): _FITTING | _MEMORY | {"sub-scales"},
}


def true_names(line: int) -> set[str]:
    return next((names for lines, names in _LABELS.items() if line in lines), set())
