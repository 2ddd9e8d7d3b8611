"""What can be said of tensors for which nobody has said what is meant. None of them holds, and damage is a fault."""

from collections import defaultdict
from dataclasses import replace

from .conservation import Losses, Pool, conserve
from .findings import Finding, Relation, Status, fault, unjudged
from .intent import Intent
from .names import block_of, layer_of, own_key
from .pairs import BY_VALUE, Outcome
from .parts import Part
from .steps import in_words, relation_of
from .workers import Workers

# No converter does these on purpose, whatever the architecture.
_NEVER_MEANT = (
    *(Relation.NOT_FINITE, Relation.ZEROS, Relation.UNDERFLOW, Relation.SHIFTED_BY_STEP, Relation.TIED_HEAD),
    *(Relation.WRONG_BLOCKS, Relation.WRONG_COLUMNS, Relation.DIALECT, Relation.MALFORMED),
)
_STRAY_ROWS = 1 / 16  # nor to so few rows. With more, it may be treating one piece of a fused tensor.
_NOT_KNOWN = "no recipe says what is meant"


def without_recipe(intent: Intent, outcomes: list[Outcome], workers: Workers) -> list[Outcome]:
    """Returns the outcomes with each difference only described, unless values were lost."""
    result = [_described(intent, outcome) for outcome in outcomes]
    has_layers = any(outcome.converted and block_of(outcome.converted.name) is not None for outcome in outcomes)
    by_layer = defaultdict(list)
    for at, outcome in enumerate(result):
        if _is_open(intent, outcome):
            by_layer[block_of(outcome.part.name) if has_layers else None].append(at)
    owners = [_pool([(at, result[at]) for at in numbers]) for numbers in by_layer.values()]
    pools = [Pool(list(sources), list(converted)) for sources, converted in owners]
    sizes = [sum(part.size for part in (*pool.sources, *pool.converted)) for pool in pools]
    has_unreadable = any(outcome.converted and not outcome.converted.view for outcome in outcomes)
    for numbers, (sources, converted), losses in zip(
        by_layer.values(), owners, workers.map(conserve, pools, sizes), strict=True
    ):
        lost = {list(sources.values())[number]: where for number, where in reversed(losses.sources.items())}
        new = {list(converted.values())[number]: where for number, where in reversed(losses.converted.items())}
        for at in numbers:
            finding = _after_search(result[at], lost.get(at), new.get(at), losses, has_unreadable)
            result[at] = replace(result[at], finding=finding)
    return result


def _is_unstated(intent: Intent, outcome: Outcome) -> bool:
    parts = [part for part in (outcome.converted, outcome.source) if part]
    return not all(map(intent.has_recipe_for, parts)) and intent.stated(*parts) is None


def _described(intent: Intent, outcome: Outcome) -> Outcome:
    """A part that is as the rules that were seen have it is still not known to be right."""
    pair = outcome.pair
    if pair is None or outcome.finding.status != Status.HOLDS or not _is_unstated(intent, outcome):
        return outcome
    steps = pair.cuts + pair.steps
    if intent.is_known and not (intent.has_recipe or steps or pair.paired_by == BY_VALUE):
        return outcome  # the user has stated the changes, and so that there are no others
    renamed = ", under a name that is not known" if pair.paired_by == BY_VALUE else ""
    message = f"it holds the source {in_words(steps)}{renamed}; {_NOT_KNOWN}"
    return replace(outcome, finding=unjudged(relation_of(steps), message))


def _is_open(intent: Intent, outcome: Outcome) -> bool:
    """Whether its finding depends on where its values went."""
    finding = outcome.finding
    if not all(part.view for part in (outcome.source, outcome.converted) if part):
        return False
    if finding.status != Status.FAULT and not (
        finding.status == Status.UNJUDGED and finding.relation == Relation.EXTRA
    ):
        return False
    if finding.relation in _NEVER_MEANT or not _is_unstated(intent, outcome):
        return False
    if finding.relation == Relation.WRONG_ROWS and outcome.reading and not outcome.part.is_vector:
        return _STRAY_ROWS * outcome.reading.rows_read < outcome.reading.wrong_rows
    if finding.relation == Relation.OTHER_TENSOR and outcome.source and outcome.converted:
        # Architectures give one name to norms in different places, and number what is no layer in their own ways.
        name = outcome.converted.name
        is_ambiguous = outcome.converted.is_vector or layer_of(name) != block_of(name)
        return is_ambiguous and own_key(outcome.source.name) != own_key(name)
    return True


def _pool(outcomes: list[tuple[int, Outcome]]) -> tuple[dict[Part, int], dict[Part, int]]:
    """Returns each side's parts, with the number of the outcome that each belongs to."""
    sources = {part: at for at, outcome in outcomes if outcome.source for part in outcome.source.entries()}
    converted = {part: at for at, outcome in outcomes if outcome.converted for part in outcome.converted.entries()}
    return sources, converted


def _after_search(outcome: Outcome, lost: str | None, new: str | None, losses: Losses, has_unreadable: bool) -> Finding:
    """`lost` and `new` say which values of its source and of its converted part the other side lacks."""
    finding = outcome.finding
    if outcome.source and outcome.converted:
        if lost or new:
            return finding
        return unjudged(_described_relation(finding), f"its values are the source's, in another form; {_NOT_KNOWN}")
    if outcome.converted:
        if new and losses.sources:
            return fault(Relation.DIFFERS, "it has values that its layer in the source lacks", f"{new} cannot be found")
        return (
            finding
            if new
            else unjudged(Relation.REARRANGED, f"its values are the source's, in another form; {_NOT_KNOWN}")
        )
    if lost and has_unreadable:
        return unjudged(Relation.MISSING, "no tensor was found to hold it, but one that cannot be read may")
    if lost:
        return replace(finding, detail=f"{lost} cannot be found in its layer")
    return unjudged(Relation.REARRANGED, f"its values are in tensors of other names; {_NOT_KNOWN}")


def _described_relation(finding: Finding) -> Relation:
    is_vague = finding.relation in (Relation.DIFFERS, Relation.SHAPE, Relation.WRONG_ROWS, Relation.OTHER_TENSOR)
    return Relation.REARRANGED if is_vague else finding.relation
