"""What to do about a fault that was seen in a whole engine."""

from dataclasses import replace

from ..running.trial.case import Diagnosis
from .faults import FAULTS

# The roles that look closer at the step which is at fault.
_CLOSER = {
    "wrong-layout": "`convert` and `matmul`",
    "permuted-twice": "`convert` and `matmul`",
    "orientation": "`load`",
    "part-order": "`fuse`",
    "shared-scale": "`fuse`",
    "wrong-expert": "`experts`",
    "wrong-tensor": "`load`",
    "missing-tensor": "`load`",
    "missing-scale": "`load`",
    "constant-factor": "`load` and `matmul`",
    "unknown": "`load`, `matmul` and `experts`",
}
# Where the fault's own advice is for another role.
_FIXES = {
    "wrong-tensor": "Look at the table that maps the file's names to the engine's, and at when the head is tied.",
    "unknown": "`--layout-repro DIR` saves the model.",
}


def with_advice_for_engines(diagnosis: Diagnosis) -> Diagnosis:
    """Returns the diagnosis with a fix that suits a whole engine, and without a rule, since those are of one weight."""
    fault = diagnosis.fault
    fix = _FIXES.get(fault, FAULTS[fault].fix)
    if fault in _CLOSER:
        fix += f" To look closer, check that step as {_CLOSER[fault]}."
    return replace(diagnosis, details={"fix": fix, "rule": None, **diagnosis.details})
