"""Verdicts as plain JSON: what crosses between pytest workers, and what every report is made from."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import asdict
from typing import Any

import numpy as np

from ..diagnosis.faults import diagnosis_json
from ..running.runner import Suite
from ..running.trial.case import Case, Verdict
from ..running.trial.trial import Trial
from .advice import advice, tighter_notes
from .conclusion import conclude

Record = dict[str, Any]

REPORT_VERSION = 1
BAD_OUTCOMES = ("failed", "error")
OUTCOMES_WORST_FIRST = (*BAD_OUTCOMES, "xfailed", "skipped", "passed")
HEAT_MAP_CELLS = (16, 48)
_WORST_SHARE = 1e9


def case_record(case: Case, verdict: Verdict) -> Record:
    record: Record = {
        "id": case.id,
        "subject": case.subject,
        "format": case.format,
        "outcome": verdict.outcome,
        "diagnosis": diagnosis_json(verdict.diagnosis),
        "purpose": case.purpose,
    }
    if verdict.share is not None:
        record["tolerance_used"] = verdict.share
    if verdict.tighter:
        record["tighter"] = verdict.tighter
    if verdict.right_range:
        record["activation_range"] = list(verdict.right_range)
    if verdict.is_not_in_build:
        record["not_in_build"] = True
    if verdict.outcome != "passed":
        extras = {"message": verdict.message, "log": verdict.log, "note": verdict.note, "reason": verdict.reason}
        record |= {key: text for key, text in extras.items() if text}
        if verdict.trial and verdict.trial.answer.is_whole:
            record["heat_map"] = _heat_map(verdict.trial)
    return record


def _heat_map(trial: Trial) -> Record:
    """The worst error in each cell of a small grid over the result, as a share of its bound."""
    shares, axes = trial.answer.shares, ["out", "in"] if trial.call.x is None else ["row of x", "out"]
    if shares.ndim == 1:
        shares, axes = shares.reshape(math.gcd(shares.size, trial.given.shape[0]), -1), ["part of the buffer", "byte"]
    shape = list(shares.shape)
    for axis, cells in enumerate(HEAT_MAP_CELLS):
        starts = np.unique(np.arange(cells) * shares.shape[axis] // cells)
        shares = np.maximum.reduceat(shares, starts, axis)
    return {"axes": axes, "shape": shape, "cells": np.minimum(shares, _WORST_SHARE).round(2).tolist()}


def _left_out(suite: Suite, records: list[Record]) -> list[Record]:
    groups = defaultdict(list)
    for each in suite.left_out:
        groups[each.case.subject, each.why, "case"].append(each.case.id)
    for record in records:
        if why := (record["diagnosis"] or {}).get("stopped_by"):
            groups[record["subject"], why, "diagnosis"].append(record["id"])
    return [{"subject": subject, "why": why, "part": part, "what": ids} for (subject, why, part), ids in groups.items()]


def _activation_ranges(records: list[Record]) -> dict[str, dict[str, list[float]]]:
    """By subject and format: the peaks of x that were right on every path measured, unless it is wrong anyway."""
    wrong = {(each["subject"], each["format"]) for each in records if each["outcome"] not in ("passed", "skipped")}
    ranges: dict[str, dict[str, list[float]]] = {}
    for record in records:
        if "activation_range" in record and (record["subject"], record["format"]) not in wrong:
            lowest, highest = record["activation_range"]
            known = ranges.setdefault(record["subject"], {}).setdefault(record["format"], [lowest, highest])
            known[:] = max(known[0], lowest), min(known[1], highest)
    return ranges


def run_report(suite: Suite, records: Iterable[Record], *, interrupted: Container[str] = ()) -> Record:
    contract, by_id = suite.config.contract, {record["id"]: record for record in records}
    in_order = [by_id[case.id] for case in suite.cases if case.id in by_id]
    conclusion = conclude(suite, {record["id"]: record for record in in_order}, interrupted=interrupted)
    subjects = suite.config.subjects.values()
    return {
        "report_version": REPORT_VERSION,
        "outcome": conclusion.outcome,
        "config": str(suite.config.path),
        "strict": suite.config.strict,
        "contract": (contract.base or contract).version,
        "engine": {"name": contract.name, "version": contract.version} if contract.base else None,
        "suite": suite.revision,
        "newer_cases": suite.newer_cases,
        "level": suite.level,
        "collected": len(suite.cases),
        "unfitted": {name: len(ids) for name, ids in suite.unfitted.items() if ids},
        "not_checked": [asdict(gap) for gap in conclusion.gaps],
        "left_out": _left_out(suite, in_order),
        "left_out_of_all": {spec.name: spec.left_out_of_all for spec in subjects if spec.left_out_of_all},
        "activation_ranges": _activation_ranges(in_order),
        "advice": list(advice(suite, by_id)),
        "notes": [*suite.notes, *tighter_notes(suite, in_order)],
        "warnings": list(suite.config.warnings),
        "errors": conclusion.errors,
        "cases": in_order,
    }
