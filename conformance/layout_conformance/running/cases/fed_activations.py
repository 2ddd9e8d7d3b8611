"""Cases of a quantizer together with the kernel whose activations it makes."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from contract_fixtures.arrays import Array, Arrays, round_up
from contract_fixtures.suite.calls import Call
from contract_fixtures.suite.plans.quantize import weight_of_floats
from contract_fixtures.suite.probes import Probe
from contract_fixtures.suite.scope import Limits

from ...diagnosis.examiner import examine_trial
from ...subjects.base import Violation, Weight
from ..trial.approximation import Approximates
from ..trial.bench import Bench
from ..trial.case import Case, Diagnosis, Verdict
from ..trial.trial import Trial
from .pairs import feed_conflict
from .probes import judge

_PAST_A_TILE = 131  # tokens: more than the 128 rows of a swizzled tile of scales


def fed_activation_cases(quantizer: Bench, kernel: Bench, kind: str) -> list[Case]:
    limits = kernel.limits & Limits(in_multiple=quantizer.limits.in_multiple)
    shape = limits.telling_shape(
        kernel.format, (kernel.format.standard_rows, 3 * math.lcm(kernel.format.unit, quantizer.format.unit))
    )
    purpose = f"runs the quantizer's real output through {kernel.spec.name!r}, as its activations"
    cases = {}
    for rows, batch in (("dense", 1), ("dense", 3), ("dense", _PAST_A_TILE), ("zeros", 3), ("natural", 3)):
        batch = limits.batch(round_up(batch, quantizer.limits.rows_multiple))
        probe = Probe(rows, kernel.format.name, shape, batch)
        name = f"{kind}-{kernel.format.name}-{probe.name}"
        case = quantizer.case(name, purpose, partial(_check, quantizer, kernel, probe), work=probe.work)
        cases[name] = replace(case, group="pair")
    return list(cases.values())


def _quantized(quantizer: Bench, x: Array) -> Trial:
    return quantizer.trial(Call((weight_of_floats(x, "F32", quantizer.contract),)))


def _check(quantizer: Bench, kernel: Bench, probe: Probe) -> Verdict:
    assert kernel.spec.x_packing
    if conflict := feed_conflict(quantizer.spec, kernel.spec.name, kernel.spec.x_packing[1]):
        return conflict

    def write(arrays: Arrays) -> Weight:
        answer = _quantized(quantizer, arrays["x"]).answer
        if not isinstance(answer, Approximates):
            raise Violation("wrong-tensors", answer.summary())
        return Weight.of(answer.written)

    trial = replace(kernel, x_writer=write).trial(kernel.call_for(probe))
    return judge(kernel, trial, partial(_examine, quantizer, kernel, trial))


def _examine(quantizer: Bench, kernel: Bench, trial: Trial) -> Diagnosis:
    alone = kernel.trial(trial.call)
    if not alone.holds:
        found = examine_trial(kernel, alone)
        return replace(found, details={**found.details, "culprit": kernel.spec.name})
    written = _quantized(quantizer, trial.first_wrong()[1].arrays["x"])
    if not written.holds:
        return examine_trial(quantizer, written)
    if trial.call.grade != "rounded" and not np.array_equal(written.found, written.call.expected):
        return Diagnosis(
            "quantizer-scale", f"changes values that {quantizer.format.name} holds under every honest scale"
        )
    message = (
        f"writes the right values, and {kernel.spec.name!r} is right for the kit's codes of them, but not for these"
    )
    return Diagnosis(
        "unknown", message, {"fix": "Look at its scale for a group of zeros, and at what it leaves in padding."}
    )
