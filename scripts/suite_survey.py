"""Measure a suite revision: the cases that subjects of every role get, their inputs, and the errors allowed."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from contract_fixtures import fixture
from contract_fixtures.arrays import Array
from contract_fixtures.bundles.documents import sha256
from contract_fixtures.bundles.files import raw
from contract_fixtures.bundles.releases import DIGEST_LENGTH
from contract_fixtures.fixtures import standard_shape
from contract_fixtures.formats.layout import CHECKPOINT
from contract_fixtures.formats.tensors.format import TensorFormat
from contract_fixtures.roles import SIGNATURES
from contract_fixtures.spec.contract import AnyFormat, Contract
from contract_fixtures.spec.parsing import Json
from contract_fixtures.suite.accuracy import PRECISIONS, Accuracy, Stages
from contract_fixtures.suite.calls import make_call
from contract_fixtures.suite.operands import OPERANDS_SINCE
from contract_fixtures.suite.plan import fuzzed_kinds, plan
from contract_fixtures.suite.plans.block_values import block_values
from contract_fixtures.suite.plans.quantize import quantizer_plan
from contract_fixtures.suite.plans.tensor_values import tensor_values
from contract_fixtures.suite.probes import KINDS, Probe
from contract_fixtures.suite.ranges import measuring_probes, promise_probes
from contract_fixtures.suite.real_weights import real_product, without_disputed_blocks
from contract_fixtures.suite.revisions import in_revision
from contract_fixtures.suite.scope import LEVELS, Limits, Scope
from contract_fixtures.suite.steps import PlainRounding, grouping, plain_row_errors, spanning_bounds
from contract_fixtures.suite.tolerance import LONG_ROW, RMS_ALLOWED, RUN_RMS_ALLOWED, STEPS_ALLOWED, WHOLE_RMS_ALLOWED
from contract_fixtures.tiny_models.architectures import ARCHITECTURES
from contract_fixtures.tiny_models.bounds import PROMPT, Declared, Golden
from contract_fixtures.tiny_models.model import TinyModel
from contract_fixtures.tiny_models.plan import FIRST_REVISION
from layout_conformance.config.model import Config
from layout_conformance.errors import ConfigError
from layout_conformance.roles import ROLES
from layout_conformance.running.runner import Suite
from layout_conformance.running.trial.case import Case
from layout_conformance.running.trial.role import Role
from layout_conformance.subjects.spec import SubjectSpec

# Two subjects of each role, by the levels that each is surveyed at, and what it declares.
_SUBJECTS: dict[str, tuple[tuple[str, ...], Limits, str]] = {
    "plain": (LEVELS, Limits(), "f32"),
    "limited": (LEVELS[:2], Limits(rows_multiple=6, in_multiple=64, max_batch=5), "f16"),
}
_FED = {"plain": "matmul", "limited": "decode"}
_STANDS_FOR_ALL = "Q4_0"
_X_FORMATS = {"FP8_G128_F32": False, "CT_MXFP4": False, "CT_NVFP4": True}  # and whether each has an input scale
_TARGET = "MLX_B4_G32"
_TINY = 2.0**-200  # keeps the logarithm of an exact result's bound finite


@dataclass
class Surveyor:
    """Makes each case's inputs once, however many levels and revisions have it."""

    contract: Contract
    formats: list[str]
    _digests: dict[tuple[str, int | None], str] = field(default_factory=dict)

    def record(self, revision: int) -> Json:
        cases: dict[str, dict[str, str]] = defaultdict(dict)
        bounds: dict[str, dict[str, float]] = {}
        for format in map(self.contract.format, self.formats):
            if revision < format.first_revision:
                continue
            for (subject, level), listed in self._cases(format.name, revision).items():
                lines = [f"{case.name} {self._digest(case, revision)}" for case in listed]
                cases[f"{subject}/{format.name}"][level] = f"{len(lines)} {_digest_of_text(lines)}"
            cases[f"drawn/{format.name}"] = self._drawn(format, revision)
            bounds |= self._bounds(format, revision)
            bounds |= self._bounds_of_logits(format, revision)
        return {"suite_revision": revision, "cases": dict(cases), "bounds": bounds}

    def levels(self, revision: int) -> dict[str, str]:
        """The lowest level of each case."""
        found: dict[str, str] = {}
        for format in self.formats:
            for (_, level), listed in self._cases(format, revision).items():
                for case in listed:
                    found.setdefault(case.id, level)
        return found

    def _cases(self, format: str, revision: int) -> dict[tuple[str, str], list[Case]]:
        """By subject and level, the lowest level first. The subjects are never started."""
        found = defaultdict(list)
        for variant, (levels, _, _) in _SUBJECTS.items():
            specs = [_spec(role, variant, self.contract.format(format), revision) for role in ROLES.values()]
            if variant == "plain" and revision > 1:
                specs += [_to_another_format(spec) for spec in specs if "to" in ROLES[spec.role].keys]
            if variant == "plain" and revision >= OPERANDS_SINCE:
                specs += _with_operands(self.contract.format(format), revision)
            subjects = {spec.name: spec for spec in specs if self._has_cases(spec, revision)}
            for level in levels if subjects else ():
                for case in Suite(Config(Path(), self.contract, subjects, level, revision=revision)).cases:
                    found[case.subject, level].append(case)
        return found

    def _has_cases(self, spec: SubjectSpec, revision: int) -> bool:
        """A role may be newer than the revision, or refuse a format."""
        try:
            Suite(Config(Path(), self.contract, {spec.name: replace(spec, feeds=None)}, "quick", revision=revision))
        except ConfigError:
            return False
        return True

    def _digest(self, case: Case, revision: int) -> str:
        # A weight follows from the case's name alone, in any role. The file around one may be corrected by a revision.
        variant, _, role = case.subject.partition("-")
        key = (
            (f"{variant}/{case.format}/{case.name}", None) if SIGNATURES[role].takes_any_weight else (case.id, revision)
        )
        if key not in self._digests:
            self._digests[key] = _digest_of_arrays(case.given() if case.given else ())
        return self._digests[key]

    def _drawn(self, format: AnyFormat, revision: int) -> dict[str, str]:
        """What decides the inputs that come from a model or from fuzzing."""
        scope = Scope(accuracy=Accuracy(revision=revision))
        kinds = [*fuzzed_kinds(format, scope, multiplies=True), *fuzzed_kinds(format, scope, multiplies=False)]
        if isinstance(format, TensorFormat):
            return {"fuzz": _digest_of_text(kinds)}
        weight = without_disputed_blocks(fixture(format.name, content="extreme").canonical, scope)
        return {"model": _digest_of_arrays(real_product(weight, scope).given()), "fuzz": _digest_of_text(kinds)}

    def _bounds_of_logits(self, format: AnyFormat, revision: int) -> dict[str, dict[str, float]]:
        """Of a short prompt on a tiny llama. They hardly depend on the format, so one stands for all."""
        if format.name != _STANDS_FOR_ALL or revision < FIRST_REVISION:
            return {}
        model = TinyModel(self.contract, format, ARCHITECTURES["llama"])
        goldens = {
            "f32": Golden(model, PROMPT, Declared()),
            "bf16": Golden(model, PROMPT, Declared(Stages("bf16", "bf16", "bf16"))),
            "rounded": Golden(model, PROMPT, Declared(x_format=format, cache_format=format)),
            "converted": Golden(replace(model, is_source=True), PROMPT, Declared()),
        }
        return {f"{format.name}/logits": {label: _size(np.array(it.bound)) for label, it in goldens.items()}}

    def _bounds(self, format: AnyFormat, revision: int) -> dict[str, dict[str, float]]:
        """One sample of each kind of probe, for a kernel and for a decoder; a long row; a model's; a quantizer's."""
        scope = Scope(accuracy=Accuracy(revision=revision))
        probes = {"long": Probe("dense", format.name, scope.limits.shape(format, (3, 4 * LONG_ROW)), 1)}
        for role, multiplies in (("kernel", True), ("decoder", False)):
            for probe in plan(format, scope, multiplies=multiplies).probes:
                if not KINDS[probe.kind].repeats_rows:  # those are large, and bounded as `dense` is
                    probes.setdefault(f"{role}-{probe.kind}", probe)
        samples = {name: make_call(probe, self.contract) for name, probe in probes.items()}
        for ranged in (*measuring_probes(format, scope)[:1], *promise_probes(format, scope)[:1]):
            samples.setdefault(ranged.grade, ranged.inputs(ranged.weight(format.name, self.contract), 1.0))
        samples["model"] = real_product(fixture(format.name).canonical, scope)
        classes = {name: Accuracy(name, revision=revision) for name in PRECISIONS}
        classes["approximate"] = Accuracy(approximate=True, revision=revision)
        if revision > 1:
            classes["staged"] = Accuracy(Stages(weights="f16", output="bf16"), revision=revision)
        if revision > 2:
            classes["accumulating"] = Accuracy(Stages("bf16", "bf16", "bf16", accumulator="f32"), revision=revision)
        sizes = {
            f"{format.name}/{name}": {label: _size(inputs.bounds(accuracy)) for label, accuracy in classes.items()}
            for name, inputs in samples.items()
        }
        if isinstance(format, TensorFormat):
            values = tensor_values(format, "steps", standard_shape(format))
            steps = PlainRounding(grouping(format, standard_shape(format)), values).steps
            factors = {"f32": STEPS_ALLOWED, "run": RUN_RMS_ALLOWED, "whole": WHOLE_RMS_ALLOWED, "rms": RMS_ALLOWED}
            sizes[f"{format.name}/quantizer"] = {
                label: _size(in_revision(table, revision) * steps) for label, table in factors.items()
            }
        elif not format.has_codebook:
            values = block_values(format, "steps", standard_shape(format))
            sizes[f"{format.name}/quantizer"] = {"f32": _size(spanning_bounds(format, values, revision))}
            if any(probe.kind == "natural" for probe in quantizer_plan(format, scope)):
                errors = plain_row_errors(format, values)
                sizes[f"{format.name}/quantizer"]["rms"] = _size(in_revision(RMS_ALLOWED, revision) * errors)
        return sizes


def _spec(role: Role, variant: str, format: AnyFormat, revision: int) -> SubjectSpec:
    _, limits, precision = _SUBJECTS[variant]
    return SubjectSpec(
        f"{variant}-{role.name}",
        role.name,
        (format.name,),
        format.canonical_layout,
        format.canonical_layout,
        feeds=f"{variant}-{_FED[variant]}" if role.pair_cases else None,
        accuracy=Accuracy(precision),
        limits=limits,
        activation_range=(0.01, 2000) if "activation_range" in role.keys and revision > 1 else None,
        guards="guards" in role.keys,
    )


def _with_operands(format: AnyFormat, revision: int) -> list[SubjectSpec]:
    """Kernels whose activations are in a format. Their rows hardly depend on the weight's, so one stands for all."""
    if format.name != _STANDS_FOR_ALL:
        return []
    kernel = replace(_spec(ROLES["matmul"], "plain", format, revision), guards=False, limits=Limits(in_multiple=128))
    return [
        replace(kernel, name=f"{name}-matmul", accuracy=Accuracy(x_format=name), bias=True, input_scale=is_calibrated)
        for name, is_calibrated in _X_FORMATS.items()
    ]


def _to_another_format(spec: SubjectSpec) -> SubjectSpec:
    limits = spec.limits & Limits(in_multiple=32)
    return replace(spec, name=f"to-{spec.role}", to=_TARGET, layout=CHECKPOINT, feeds=None, limits=limits)


def _size(bounds: Array) -> float:
    return round(float(np.log2(bounds.astype(np.float64) + _TINY).mean()), 4)


def _digest_of_arrays(arrays: Iterable[Array]) -> str:
    return _digest_of_text(sha256(raw(array)) for array in arrays)


def _digest_of_text(lines: Iterable[str]) -> str:
    return sha256("\n".join(lines).encode())[:DIGEST_LENGTH]
