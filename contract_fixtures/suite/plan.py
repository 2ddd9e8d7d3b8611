"""Which probes to run on a subject that is handed a weight."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..arrays import Shape, round_up
from ..fixtures import standard_shape
from ..formats.protocol import Format
from ..formats.tensors.format import TensorFormat
from .large import large_calls, large_shape, own_calls
from .probes import VARIED, Probe
from .rows import combs_in_sweep
from .scope import Limits, Scope

MAX_FITTED_ELEMENTS = 1 << 25

# Kernels choose a path from these three together. Each pair of classes meets once, in a Latin square.
ROWS = (1, 3, 7, 33, 64, 96, 128, 515)
BLOCKS = (1, 2, 3, 5, 7, 8, 9, None)  # None is a long row
BATCHES = ((1,), (2,), (3,), (8,), (9,), (16,), (17, 31), (33, 65))
# Real row lengths. The longest go with the fewest rows, to keep the weights small.
LONG_ROWS = {1: 11008, 3: 11008, 7: 11008, 33: 4096, 64: 4096, 96: 2880, 128: 2880, 515: 1056}
READ_BACK_BATCH = 32
CODEBOOK_ROWS = 1152  # of one block: each of 2,048 entries occurs about 18 times
PAST_INT16, PAST_UINT16 = 32771, 65539
THIN_ELEMENTS = 1 << 22  # the most numbers that a thin case of the level `standard` hands over as floats
_LONGEST_SWEEP_BATCH = 65


@dataclass(frozen=True)
class Plan:
    probes: tuple[Probe, ...]
    unfitted: tuple[Probe, ...]  # those that the limits would make too large


def plan(format: Format, scope: Scope, *, multiplies: bool) -> Plan:
    """The probes for a kernel or, without `multiplies`, a converter or decoder. Each level includes the one before."""
    wanted = [*_read_backs(format, scope), *_shapes(format, scope.level)]
    wanted += _thin(format, scope, multiplies)
    for shape in edge_shapes(format, scope):
        wanted.append(Probe("edge", format.name, shape, READ_BACK_BATCH, since=2))
        wanted += [Probe("edge-sums", format.name, shape, batch, since=2) for batch in (1, 9) if multiplies]
    if multiplies:
        wanted += _activations(format, scope)
    wanted += _fenced(format, scope)
    for shape, batch in large_calls(format, scope, multiplies=multiplies):
        wanted.append(Probe("large", format.name, shape, batch, since=3))
    wanted = [fit(probe, format, scope.limits) for probe in wanted]
    own = own_probes(format, scope)
    wanted += own
    if not multiplies:
        wanted = [_without_activations(probe) for probe in wanted]
    elif not scope.accuracy.is_tight:
        wanted += list(_sweeps(wanted, scope.limits))
    elif not format.scale_type.mantissa_bits:  # its scales differ so much that one row's sum hides the least of them
        wanted += list(_sweeps([probe for probe in wanted if probe.shape[0] == 1], scope.limits))
    asked_for = {probe.shape for probe in own}
    kept: list[Probe] = []
    unfitted: list[Probe] = []
    for probe in scope.select(wanted):
        fits = math.prod(probe.shape) <= MAX_FITTED_ELEMENTS or probe.shape in asked_for
        (kept if fits else unfitted).append(probe)
    return Plan(tuple(kept), tuple(unfitted))


def _without_activations(probe: Probe) -> Probe:
    return replace(probe, kind="shape" if probe.kind in ("dense", "reuse") else probe.kind, batch=None)


def own_probes(format: Format, scope: Scope) -> list[Probe]:
    return [Probe("large", format.name, shape, batch) for shape, batch in own_calls(format, scope)]


def loader_probes(format: Format, scope: Scope) -> list[Probe]:
    """The weights that a loader gets. Writing each to a file is costly, so they are a decoder's of a lower level."""
    decoders = replace(scope, level="standard" if scope.level == "thorough" else "quick")
    left_out = ("thin", "fenced", "shape") if scope.level == "quick" else ("thin", "fenced")
    probes = [probe for probe in plan(format, decoders, multiplies=False).probes if probe.kind not in left_out]
    if scope.level != "quick":
        probes.append(Probe("large", format.name, large_shape(format, scope), since=3))
    return probes


def pair_plan(format: Format, scope: Scope, *, multiplies: bool) -> list[Probe]:
    """The probes that go through a converter and then its consumer. `scope` has the limits of both."""
    name, limits = format.name, scope.limits
    small, large = limits.telling_shape(format), limits.telling_shape(format, (2 * format.unit, 3 * format.unit))
    wanted = [Probe("wide", name, small), Probe("shape", name, large)]
    if multiplies:
        wanted = [
            Probe("narrow", name, small, READ_BACK_BATCH),
            Probe("dense", name, small, 1),
            Probe("dense", name, large, 3),
        ]
    return scope.select(fit(probe, format, limits) for probe in wanted)


def fuzzed_kinds(format: Format, scope: Scope, *, multiplies: bool) -> list[str]:
    """The kinds that fuzzing draws from. Shapes count most, since the fixed cases leave most of them out."""
    read_backs = ["narrow", "wide"] if multiplies else ["narrow"]
    if format.scale_type.has_subnormals:
        read_backs.append("subnormal")
    read_backs.append(_every_exponent(scope))
    kinds = ["dense" if multiplies else "shape"] * len(read_backs) + read_backs
    if multiplies:
        kinds += [probe.kind for probe in scope.select(varied_probes(format.name, standard_shape(format), 1))]
    if scope.revision >= 3:
        kinds.append("large")
    return kinds


def fit(probe: Probe, format: Format, limits: Limits) -> Probe:
    return replace(probe, shape=limits.shape(format, probe.shape), batch=probe.batch and limits.batch(probe.batch))


def _every_exponent(scope: Scope) -> str:
    return "half-range" if scope.accuracy.has_f16 else "extreme"


def _read_backs(format: Format, scope: Scope) -> Iterator[Probe]:
    name, level, shape, scale = format.name, scope.level, scope.limits.telling_shape(format), format.scale_type
    batches = (READ_BACK_BATCH,) if level == "quick" else (READ_BACK_BATCH, 1)
    for batch in batches if level == "quick" else (*batches, 8):
        yield Probe("narrow", name, shape, batch)
    for batch in (*batches, 8) if level == "thorough" else batches[:1]:
        yield Probe("wide", name, shape, batch)
    exponents = _every_exponent(scope)
    # Enough rows for every exponent to occur.
    patterns = scale.largest if scale.bytes == 1 else len(scale.exponents)
    tall = (max(shape[0], round_up(math.ceil(patterns / format.scales_in_row(shape[1])), 4)), shape[1])
    for batch in batches:
        if scale.has_subnormals:
            yield Probe("subnormal", name, shape, batch)
        yield Probe(exponents, name, tall, batch)
    if format.is_float and scale.name == "f16":
        yield Probe("patterns", name, (248, 256), READ_BACK_BATCH)
    if format.has_codebook and level != "quick":
        yield Probe("codebook", name, (CODEBOOK_ROWS, format.elements), READ_BACK_BATCH)
    yield Probe("reuse", name, shape, READ_BACK_BATCH + 1)
    if level == "quick":
        return
    # So small a weight may never leave a kernel's scalar tail. Give the vector body the same contents.
    aligned, ragged = (64, 8 * format.unit), (67, 9 * format.unit)
    yield Probe("reuse", name, aligned, 65)
    yield Probe("sampled", name, aligned, 65)
    yield Probe(exponents, name, aligned, 8)
    if scale.has_subnormals:
        yield from (Probe("subnormal", name, *each) for each in ((aligned, 1), (aligned, 65), (ragged, 1), (ragged, 8)))


def _shapes(format: Format, level: str) -> Iterator[Probe]:
    name, unit = format.name, format.unit
    for row, out in enumerate(ROWS):
        for column, blocks in enumerate(BLOCKS):
            shape = (out, blocks * unit if blocks else round_up(LONG_ROWS[out], unit))
            batches = BATCHES[(row + column) % len(BATCHES)]
            if level == "thorough":
                yield from (Probe("dense", name, shape, batch) for group in BATCHES for batch in group)
            elif level == "standard" or column == (2 * row + row // 4) % len(BLOCKS):
                yield Probe("dense", name, shape, batches[row % len(batches)])
    # Both dimensions are whole blocks, so a grid taken from GGUF's unreversed `ne` still fits.
    yield Probe("dense", name, (2 * unit, 3 * unit), 3)
    if level != "quick":
        yield Probe("dense", name, (12, round_up(576, unit)), 4)
        yield Probe("dense", name, (67, round_up(1056, unit)), 67)  # ragged and large in all three at once
        yield Probe("dense", name, (PAST_INT16, round_up(64, unit)), 1)  # small blocks also outnumber a uint16
        if format.is_float:
            yield from (Probe("tail", name, (5, in_), batch) for in_, batch in ((7, 1), (33, 3), (111, 17)))
    if level == "thorough":
        yield Probe("dense", name, (PAST_INT16, 2 * unit), 17)
        yield Probe("dense", name, (PAST_UINT16, unit), 1)
        yield Probe("dense", name, (1027, 4096), 129)


def edge_shapes(format: Format, scope: Scope) -> list[Shape]:
    """Those that end inside a group, a tile or a word, as far as the format and the subject's limits allow."""
    if not isinstance(format, TensorFormat):
        return []
    rows, unit = scope.limits.telling_shape(format)[0], format.unit
    wanted = [(rows + 3, 2 * unit + unit // 2), (rows // 2 + 1, unit + 5)]
    if scope.level != "quick":
        wanted += [(rows, 3 * unit + 8), (5, unit // 2), (rows + 8, 2 * unit - 1)]
    fitted = dict.fromkeys(scope.limits.shape(format, shape) for shape in wanted)
    return [shape for shape in fitted if shape[1] % unit or shape[0] % math.lcm(format.row_tile, scope.limits.group)]


def varied_probes(format: str, shape: Shape, batch: int) -> list[Probe]:
    return [Probe(kind, format, shape, batch, since=2) for kind in VARIED]


def paths(format: Format, level: str) -> list[tuple[Shape, int]]:
    """Shapes and batches for a kernel's paths: one row, a few, and many; each in short rows, and two in long ones."""
    unit = format.unit
    short = [((7, 3 * unit), 1), ((33, 5 * unit), 4)]
    if level == "quick":
        return short
    return [
        *short,
        ((64, max(512, 2 * unit)), 33),
        ((4, round_up(8192, unit) + unit), 1),
        ((16, round_up(4096, unit)), 9),
    ]


def _activations(format: Format, scope: Scope) -> Iterator[Probe]:
    stages = scope.accuracy.stages
    for shape, batch in paths(format, scope.level):
        yield from varied_probes(format.name, shape, batch)
        if stages.sums == "f32":  # a low precision cannot add up a long row of equal terms
            yield Probe("saturated", format.name, shape, batch, since=2)
        if stages.weights != "f32" or stages.sums != stages.output:  # or another stage's bound would hide its sums
            yield Probe("sums", format.name, shape, batch, since=2)


def _thin(format: Format, scope: Scope, multiplies: bool) -> Iterator[Probe]:
    """Each axis in turn goes past 16 bits, which is also past the limits of a GPU's grid and shared memory."""
    if scope.level == "quick":
        return
    name, unit = format.name, format.unit
    has_small_blocks = PAST_UINT16 * unit <= THIN_ELEMENTS
    takes_more = has_small_blocks or scope.level == "thorough"
    tall = (round_up(PAST_UINT16, format.separable_rows(unit)), unit)
    if not has_small_blocks and (scope.has_largest_blocks or scope.level == "thorough"):
        yield Probe("thin", name, tall, 1, since=2)
    if takes_more:  # a batch, and one row alone
        yield Probe("thin", name, tall, 9, since=2)
    yield Probe("thin", name, (3, round_up(PAST_UINT16, unit)), 9, since=2)
    if scope.level == "thorough" and not format.is_float:
        yield Probe("thin", name, (1, PAST_UINT16 * unit), 1, since=2)
    if multiplies and not scope.limits.row_by_row:
        yield Probe("thin", name, (259, unit), 1027, since=2)
        yield Probe("thin", name, (3, unit), 4099, since=2)
        if takes_more:
            yield Probe("thin", name, (3, unit), PAST_UINT16, since=2)
        if not has_small_blocks and (scope.has_largest_blocks or scope.level == "thorough"):
            yield Probe("thin", name, (3, unit), PAST_INT16, since=3)
        yield Probe("thin", name, (16, max(round_up(512, unit), 2 * unit)), 4099, since=3)


def _fenced(format: Format, scope: Scope) -> Iterator[Probe]:
    """Each axis in turn ends inside a tile. Call stay aligned, so these are sizes that leave no gap before a page."""
    unit = format.unit
    calls = [((64, 3 * unit), 1), ((67, 9 * unit), 9)]
    if scope.level != "quick":
        calls += [((64, 3 * unit), 4), ((67, 9 * unit), 1), ((96, 5 * unit), 33)]
        calls += [((64, in_), 8) for _, in_ in edge_shapes(format, scope)[:2]]
    yield from (Probe("fenced", format.name, shape, batch, since=3) for shape, batch in calls)


def _sweeps(probes: list[Probe], limits: Limits) -> Iterator[Probe]:
    """A wide bound can hide a lost tile in a dense row, so each shape and batch gets sparse rows too."""
    for probe in probes:
        assert probe.batch is not None
        combs = combs_in_sweep(probe.shape)
        has_every_comb = probe.kind in ("large", "fenced") and probe.batch >= 2 * combs
        if probe.is_identity or has_every_comb:
            continue
        # Each call may decode the whole weight, so a very large one takes its combs in few calls.
        least_batch = min(combs, math.ceil(combs * math.prod(probe.shape) / MAX_FITTED_ELEMENTS))
        batch = max(least_batch, min(probe.batch, _LONGEST_SWEEP_BATCH))
        yield Probe("sweep", probe.format, probe.shape, limits.batch(batch), since=max(3, probe.since))
