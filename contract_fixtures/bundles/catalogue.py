"""What a contract's bundle covers: which formats, layouts and probes, and which of those are stored as files."""

import math

from ..errors import ContractError
from ..formats.layout import CHECKPOINT, INPUT_BLOCK_MAJOR, ROW_MAJOR, Layout
from ..formats.protocol import Format
from ..spec.contract import Contract
from ..suite.accuracy import PRECISIONS, Accuracy
from ..suite.plan import READ_BACK_BATCH, plan
from ..suite.probes import VARIED, Probe
from ..suite.revisions import in_revision
from ..suite.scope import Limits, Scope
from ..suite.tolerance import EXPONENTS, INT8_DEVIATIONS, LONG_ROW, SUM_ROUNDINGS, tolerance

# The probes that are stored as files: by kind, the batches (None is a converter's or decoder's), the most elements
# in the weight, and the longest row. Bounds take 24 bytes a result and one-hot rows the square of their length, so
# this table decides a bundle's size.
_STORED = {
    "narrow": ((1, 8, READ_BACK_BATCH), 1 << 14, 1024),
    "wide": ((None,), 1 << 14, 1024),
    "subnormal": ((1,), 1 << 14, 1024),
    "extreme": ((1,), 1 << 14, 1024),
    "dense": ((1, 2, 3, 8, 9), 1 << 9, 256),
    "tail": ((None, 1, 3, 17), 1 << 10, 128),
    "edge": ((None,), 1 << 14, 1024),
    "edge-sums": ((1,), 1 << 14, 1024),
    **dict.fromkeys(VARIED, ((1,), 1 << 14, 1024)),
}


def covered_layouts(contract: Contract) -> list[Layout]:
    """An engine answers for what it defines or uses, so that additions to the built-in contract leave it alone."""
    used = {name for interface in contract.interfaces.values() for name in (interface.layout, interface.source)}
    used |= {str(interface.operands.get("activation_layout")) for interface in contract.interfaces.values()}
    names = {ROW_MAJOR, INPUT_BLOCK_MAJOR, CHECKPOINT} | own_layouts(contract) | used
    return [layout for name, layout in contract.all_layouts.items() if name in names]


def own_layouts(contract: Contract) -> set[str]:
    return contract.own_names("layouts") | contract.own_names("tensor_layouts")


def named_formats(contract: Contract) -> set[str]:
    """Those that the contract defines, or names in an interface or a layout of its own."""
    names = contract.own_names("formats")
    names.update(name for interface in contract.interfaces.values() for name in interface.formats)
    promised = (interface.operands.get("activations") for interface in contract.interfaces.values())
    names.update(str(name) for name in promised if name)
    names.update(name for layout in contract.own_names("layouts") for name in contract.layouts[layout].tiles or ())
    names.update(name for family in contract.own_names("families") for name in contract.families[family].examples)
    for layout in map(contract.layout, contract.own_names("tensor_layouts")):
        names.update(name for name in contract.tensor_examples if layout.holds(contract.format(name)))
    return names


def covered_formats(contract: Contract) -> list[str]:
    """A contract that names no format speaks of all `weight_formats`. The built-in one's bundle has only those."""
    names = named_formats(contract) if contract.base else set()
    return in_order(contract, names) or contract.weight_formats


def released_formats(contract: Contract) -> list[str]:
    """Those that a release records."""
    return covered_formats(contract) if contract.base else [*contract.formats, *contract.tensor_examples]


def in_order(contract: Contract, names: set[str]) -> list[str]:
    return [*(name for name in contract.formats if name in names), *sorted(names - set(contract.formats))]


def standard_probes(format: Format, layout: Layout) -> tuple[Probe, Probe]:
    """The smallest weight that tells this layout from the others: to convert or decode, and to multiply."""
    shape = Limits().within(layout).telling_shape(format)
    return Probe("wide", format.name, shape), Probe("dense", format.name, shape, 1)


def catalogue(contract: Contract, format: Format, revision: int) -> dict[Probe, bool]:
    """Every probe of a standard run without limits, and each layout's standard ones. True means stored as files."""
    if revision < format.first_revision:
        raise ContractError(f"suite revision {revision} has no {format.name}; choose a later one")
    scopes = [Scope(accuracy=Accuracy(precision, revision=revision)) for precision in PRECISIONS]
    plans = [plan(format, scope, multiplies=multiplies) for multiplies in (False, True) for scope in scopes]
    probes = [probe for each in plans for probe in each.probes]
    listed = {probe: _is_small(probe) for probe in probes}
    for layout in covered_layouts(contract):
        if layout.holds(format):
            listed |= dict.fromkeys(standard_probes(format, layout), True)
    return listed


def _is_small(probe: Probe) -> bool:
    batches, elements, longest = _STORED.get(probe.kind, ((), 0, 0))
    return probe.batch in batches and math.prod(probe.shape) <= elements and probe.shape[1] <= longest


def tolerances(revision: int) -> dict[str, float]:
    """Every share and factor in use, with one long row to show how it grows. The large cases are judged by these."""
    rows = [(grade, grade, 1) for grade, values in EXPONENTS.items() if min(values) <= revision]
    rows.append((f"dense-{16 * LONG_ROW}", "dense", 16 * LONG_ROW))
    factors = {"sum-roundings": SUM_ROUNDINGS, "int8-deviations": INT8_DEVIATIONS}
    return {name: in_revision(values, revision) for name, values in factors.items() if min(values) <= revision} | {
        f"{name}/{precision}{suffix}": tolerance(grade, Accuracy(precision, approximate, revision), in_)
        for name, grade, in_ in rows
        for precision in PRECISIONS
        for approximate, suffix in ((False, ""), (True, "/approximate"))
    }
