"""Follow a recipe's plans from the tensors of one side to those of the other, expert by expert and piece by piece."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

from contract_fixtures.spec.contract import Contract

from . import steps as kinds
from .findings import Relation, fault, unjudged
from .modules import other_readings
from .names import use_of
from .pairs import Pair, Pairing, Unpaired
from .parts import TensorPart
from .planning import Group, TensorPlan
from .recipe import GGUF, TRANSFORMERS
from .sizes import UnknownSizeError
from .steps import Step, Steps, after_cuts, applied, resolved, undoing
from .views import ShapeError


class Linker:
    """Follows plans from the origin to the target. Pairs come out from the source to the converted model."""

    def __init__(self, pairing: Pairing, contract: Contract, targets: dict[str, Group]) -> None:
        self._pairing = pairing
        self._intent = pairing.intent
        self._contract = contract
        self._targets = targets
        self._unused = dict(targets)
        self._absent: list[Unpaired] = []
        self._spare: list[TensorPart] = []  # experts of the target that no plan has

    def link(self, plan: TensorPlan) -> None:
        targets = self._targets.get(plan.name or "", {})
        self._unused.pop(plan.name or "", None)
        by_expert: dict[int | None, list[Pair]] = defaultdict(list)
        for group, steps in plan.pieces:
            for expert, part in group.items():
                partner = targets.get(expert) or next(iter(targets.values()), part)
                by_expert[expert].append(self._begun(self._read_as(part, partner), partner, steps, plan))
        first = next(iter(by_expert.values()))[0]
        if None in targets and targets[None].view and first.source.view and not first.problem:
            whole = self._read_as(targets[None], first.source)
            is_stacked = None not in by_expert or applied(first.source, first.steps).is_stack
            has_axis = len(whole.dims) == len(applied(first.source, first.steps).dims) + (None not in by_expert)
            targets = {at: whole.entry(at) for at in range(whole.dims[0])} if is_stacked and has_axis else {None: whole}
        if None in by_expert and None not in targets and first.source.view and not first.problem:
            by_expert = _by_expert(by_expert[None]) or by_expert
        if None in targets and None not in by_expert and not targets[None].view:
            targets = dict.fromkeys(by_expert, targets[None])
        for expert, pieces in by_expert.items():
            if expert in targets:
                self._pairing.pairs += map(self._directed, _joined(pieces, targets[expert]))
            else:
                self._absent += (Unpaired(each.source, each.steps, plan.name) for each in pieces)
        self._spare += (part for expert, part in targets.items() if expert not in by_expert)

    def _read_as(self, part: TensorPart, partner: TensorPart) -> TensorPart:
        """Tensors that no config describes may fit several shapes, and then the other side's decides."""
        if part.problem is None or sorted(part.dims) == sorted(partner.dims):
            return part
        readings = other_readings(part, self._contract)
        return next((each for each in readings if sorted(each.dims) == sorted(partner.dims)), part)

    def _begun(self, part: TensorPart, partner: TensorPart, steps: Steps, plan: TensorPlan) -> Pair:
        """Returns a pair whose source has been cut, and whose other steps have their numbers."""
        intent = self._intent
        name = plan.name if plan.name and intent.target.convention == GGUF else self._pairing.usual_name(part)
        pair = Pair(part, partner, name)
        if not part.view:
            return pair
        is_turned = _is_input_major(intent.origin.convention, part) != _is_input_major(
            intent.target.convention, partner
        )
        steps = tuple(
            Step(kinds.TRANSPOSED) if is_turned and each.kind == kinds.OUTPUTS_FIRST else each for each in steps
        )
        steps = tuple(_with_heads(each, name) for each in steps if each.kind != kinds.OUTPUTS_FIRST)
        try:
            steps = resolved(steps, part, intent.sizes)
        except UnknownSizeError as error:
            return replace(pair, problem=unjudged(kinds.relation_of(steps), f"it is meant to change, but {error}"))
        except ShapeError as error:
            return replace(pair, problem=unjudged(Relation.SHAPE, "its recipe does not fit the source", str(error)))
        cuts = steps[: after_cuts(steps)]
        source = replace(applied(part, cuts), piece=use_of(plan.name or "") if cuts else "")
        return Pair(source, partner, name, steps[len(cuts) :], cuts)

    def _directed(self, pair: Pair) -> Pair:
        intent = self._intent
        if intent.is_reversed:
            steps = undoing(pair.steps, pair.source) if pair.source.view else ()
            pair = replace(pair, source=pair.converted, converted=pair.source, steps=steps, cuts=())
        stated = intent.stated(pair.converted, pair.source)
        if stated is None or intent.is_ignored(pair.converted, pair.source) or not pair.source.view:
            return pair
        try:
            steps = resolved(tuple(_with_heads(each, pair.name) for each in stated), pair.source, intent.sizes)
        except UnknownSizeError as error:
            return replace(pair, problem=unjudged(kinds.relation_of(stated), f"it is meant to change, but {error}"))
        except ShapeError as error:
            return replace(pair, problem=fault(Relation.SHAPE, "what --expect says does not fit it", str(error)))
        return replace(pair, steps=steps, problem=None)

    def finish(self) -> Pairing:
        pairing = self._pairing
        spare = self._spare + [part for group in self._unused.values() for part in group.values()]
        pairing.sources = [Unpaired(part) for part in spare] if self._intent.is_reversed else self._absent
        pairing.converted = [each.part for each in self._absent] if self._intent.is_reversed else spare
        return pairing


def _is_input_major(convention: str, part: TensorPart) -> bool:
    """A quantizer turns such a matrix round, so that its groups run along the inputs."""
    return convention == TRANSFORMERS and part.module is None


def _with_heads(each: Step, name: str) -> Step:
    if each.kind not in (kinds.PERMUTED, kinds.UNPERMUTED) or each.arguments:
        return each
    return Step(each.kind, ("kv_heads" if use_of(name) == "attn_k" else "heads",))


def _by_expert(pieces: list[Pair]) -> dict[int | None, list[Pair]]:
    """Returns the pieces of a stack expert by expert, or nothing if it is no stack."""
    experts: dict[int | None, list[Pair]] = defaultdict(list)
    for pair in pieces:
        if not applied(pair.source, pair.steps).is_stack:
            return {}
        # Only these steps do to one expert what they do to the stack.
        if not all(each.kind == kinds.TRANSPOSED or kinds.KINDS[each.kind].compute for each in pair.steps):
            pair = replace(pair, source=applied(pair.source, pair.steps), steps=(), cuts=pair.cuts + pair.steps)
        for source in pair.source.entries():
            experts[source.expert].append(replace(pair, source=source))
    return experts


def _joined(pieces: list[Pair], target: TensorPart) -> Iterator[Pair]:
    """Returns each piece with its own rows of the target."""
    if len(pieces) == 1 or not target.view or any(pair.problem or not pair.source.view for pair in pieces):
        problem = next((pair.problem or pair.source.problem for pair in pieces if len(pieces) > 1), None)
        yield from (replace(pair, converted=target, problem=pair.problem or problem) for pair in pieces)
        return
    sizes = [applied(pair.source, pair.steps).dims[0] for pair in pieces]
    if sum(sizes) != target.dims[0]:
        problem = fault(Relation.SHAPE, "it has another shape", f"{target.dims[0]:,} rows, not {sum(sizes):,}")
        yield from (replace(pair, converted=target, problem=problem) for pair in pieces)
        return
    for pair, size, stop in zip(pieces, sizes, accumulate(sizes), strict=True):
        yield replace(pair, converted=target.outputs(range(stop - size, stop), f"rows {stop - size} to {stop - 1}"))
