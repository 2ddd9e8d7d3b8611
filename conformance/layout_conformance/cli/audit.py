"""`layout-conformance audit`."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import click

from contract_fixtures import ContractError
from contract_fixtures.formats.layout import ROW_MAJOR
from contract_fixtures.spec.contract import Contract

from ..models.checkpoints.audit import STATUSES, AuditFinding, audit
from ..models.checkpoints.gguf_flaws import refuse_flaws
from ..models.checkpoints.opening import open_checkpoint, open_model
from ..models.checkpoints.placement import Rules, check_patterns, place, renamed
from ..models.checkpoints.tensors import FileEntry
from ..models.checkpoints.wildcards import matches
from ._checkpoints import EXIT_CODES, echo_line, layout_option, override_option, progress_bar, split_rules
from ._options import contract_option

REPORT_VERSION = 1
_SHOWN = {"violation": 20, "incomplete": 20, "holds": 3}  # tensors of each status


@click.command("audit")
@click.argument("source", type=click.Path(path_type=Path))
@click.argument("converted", type=click.Path(path_type=Path))
@layout_option
@override_option
@click.option(
    "--rename",
    "renames",
    multiple=True,
    metavar="PATTERN=NAME",
    callback=split_rules,
    help="What tensors are called in CONVERTED, as in 'blk.*.attn_q.weight=layers.*.wq'. May be repeated.",
)
@click.option("--skip", "skips", multiple=True, metavar="PATTERN", help="Leave these tensors out. May be repeated.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--verbose", "-v", is_flag=True, help="List every tensor.")
@contract_option
def command(
    source: Path,
    converted: Path,
    layout: str,
    overrides: Rules,
    renames: Rules,
    skips: tuple[str, ...],
    as_json: bool,
    verbose: bool,
    contract: Contract,
) -> None:
    """Compare a converted model with its source, tensor by tensor.

    SOURCE is a GGUF file. CONVERTED is GGUF, safetensors, or a safetensors index.
    """
    model, output = open_model(source, contract), open_checkpoint(converted, contract)
    refuse_flaws(model, model)
    refuse_flaws(output, model)
    placements, names = place(model, contract, layout, overrides), renamed(model, renames)
    check_patterns("--skip", skips, model)
    checked = [each for each in placements if not matches(skips, each.tensor.name)]
    if not checked:
        raise ContractError("--skip leaves no tensor to check")
    with progress_bar(checked) as bar:
        findings = {each.tensor.name: found for each, found in audit(checked, output, names, contract, bar.update)}
    rows = [
        _row(each.tensor, each.layout.name, findings.get(each.tensor.name, AuditFinding("skipped")))
        for each in placements
    ]
    accounted = set(names.values())
    rows += [_row(tensor, None, _extra(tensor)) for tensor in output.tensors if tensor.name not in accounted]
    counts = Counter(row["status"] for row in rows)
    outcomes = {STATUSES[status] for status in counts}
    shows_nothing = not contract.layout(layout).is_canonical and all(each.layout.is_canonical for each in checked)
    if shows_nothing:
        outcomes.add("incomplete")
    report = {
        "audit_version": REPORT_VERSION,
        "contract": (contract.base or contract).version,
        "engine": {"name": contract.name, "version": contract.version} if contract.base else None,
        "layout": contract.layout(layout).name,
        "outcome": next(outcome for outcome in EXIT_CODES if outcome in outcomes),
        "counts": {status: counts[status] for status in STATUSES if counts[status]},
        "tensors": rows,
    }
    if as_json:
        click.echo(json.dumps(report, indent=1))
    else:
        _print(report, verbose)
        if shows_nothing:
            echo_line(f"No tensor that was checked belongs in {report['layout']}. Floats move only with --override.")
    raise SystemExit(EXIT_CODES[str(report["outcome"])])


def _extra(tensor: FileEntry) -> AuditFinding:
    if tensor.unreadable:
        return AuditFinding("unchecked", f"the source has no such tensor, and {tensor.unreadable}")
    return AuditFinding("extra", "the source has no such tensor")


def _row(tensor: FileEntry, layout: str | None, finding: AuditFinding) -> dict[str, Any]:
    about = {"name": tensor.name, "type": tensor.type, "shape": list(tensor.shape), "layout": layout}
    return {**about, "status": finding.status, "message": finding.message, **finding.details}


def _print(report: dict[str, Any], verbose: bool) -> None:
    for status in report["counts"]:
        rows = [row for row in report["tensors"] if row["status"] == status and (verbose or row["message"])]
        shown = rows if verbose else rows[: _SHOWN[STATUSES[status]]]
        for row in shown:
            echo_line(f"{status:15} {row['name']} ({row['type']} {row['shape']}): {row['message'] or row['layout']}")
        if len(shown) < len(rows):
            echo_line(f"{status:15} and {len(rows) - len(shown)} more; --verbose lists them")
    counts = ", ".join(f"{count} {status}" for status, count in report["counts"].items())
    echo_line(f"{report['outcome']}: {counts} ({report['layout']}, contract {report['contract']})")
    if {"missing", "extra"} <= set(report["counts"]):
        echo_line("If the converter renames tensors, say how with --rename.")
    moved = [row["status"] for row in report["tensors"] if row["layout"] not in (None, ROW_MAJOR)]
    if "corrupt" in moved and "as-declared" not in moved:
        echo_line("No moved tensor is right. Check --layout, and that the source comes before the converted model.")
    if "unchecked" in report["counts"]:
        echo_line("Describe an unknown type in an engine's contract (--contract), or leave its tensors out (--skip).")
