"""What can be said of tensors for which nobody has said what is meant. None of them holds, and damage is a fault."""

from collections import defaultdict
from dataclasses import replace

from .conservation import Loss, Pool, conserve
from .findings import Finding, Relation, Status, fault, unjudged
from .intent import Intent
from .limits import STRAY_ROWS
from .names import block_of, layer_of, own_key
from .pairs import BY_VALUE, Outcome
from .parts import TensorPart
from .steps import in_words, relation_of
from .workers import Workers

# No converter does these on purpose, whatever the architecture.
_NEVER_MEANT = (
    *(Relation.NOT_FINITE, Relation.ZEROS, Relation.UNDERFLOW, Relation.SHIFTED_BY_STEP, Relation.TIED_HEAD),
    *(Relation.WRONG_BLOCKS, Relation.WRONG_COLUMNS, Relation.DIALECT, Relation.MALFORMED),
)
_FEW_EXPERTS = 4
_NOT_KNOWN = "no recipe says what is meant"
_IN_ANOTHER_FORM = f"its values are the source's, in another form; {_NOT_KNOWN}"


def without_recipe(intent: Intent, outcomes: list[Outcome], workers: Workers) -> list[Outcome]:
    """Returns the outcomes with each difference only described, unless values were lost."""
    result = [_described(intent, outcome) for outcome in outcomes]
    open_ones = {at: outcome for at, outcome in enumerate(result) if _is_open(intent, outcome)}
    has_layers = any(outcome.converted and block_of(outcome.converted.name) is not None for outcome in outcomes)
    pools, owners = _pools(intent, open_ones, has_layers)
    sizes = [sum(part.size for part in (*pool.sources, *pool.converted)) for pool in pools]
    lost: dict[int, Loss] = {}
    new: dict[int, Loss] = {}
    beside_losses = set()
    for pool, losses in zip(pools, workers.map(conserve, pools, sizes), strict=True):
        lost |= {owners[pool.sources[at]]: where for at, where in losses.sources.items()}
        new |= {owners[pool.converted[at]]: where for at, where in losses.converted.items()}
        beside_losses |= {owners[part] for part in pool.converted if losses.sources}
    has_unreadable = any(outcome.converted and not outcome.converted.view for outcome in outcomes)
    for at, outcome in open_ones.items():
        finding = _after_search(outcome, lost.get(at), new.get(at), at in beside_losses, has_unreadable)
        result[at] = replace(outcome, finding=finding)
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
        return STRAY_ROWS * outcome.reading.rows_read < outcome.reading.wrong_rows
    if finding.relation == Relation.OTHER_TENSOR and outcome.source and outcome.converted:
        # Architectures give one name to norms in different places, and number what is no layer in their own ways.
        name = outcome.converted.name
        is_ambiguous = outcome.converted.is_vector or layer_of(name) != block_of(name)
        return is_ambiguous and own_key(outcome.source.name) != own_key(name)
    return True


def _pools(intent: Intent, outcomes: dict[int, Outcome], has_layers: bool) -> tuple[list[Pool], dict[TensorPart, int]]:
    """Returns the parts among which values are sought, and the number of each part's outcome.

    That is a layer's, but each expert that both sides have is searched alone, since a layer may have hundreds.
    """
    owners = {}
    layers: dict[int | None, tuple[list[TensorPart], list[TensorPart]]] = defaultdict(lambda: ([], []))
    for at, outcome in outcomes.items():
        sides = layers[intent.layer(outcome.part) if has_layers else None]
        for side, whole in zip(sides, (outcome.source, outcome.converted), strict=True):
            for part in whole.entries() if whole else ():
                side.append(replace(part))  # a tied tensor is in two outcomes
                owners[side[-1]] = at
    pools: list[Pool] = []
    for sources, converted in layers.values():
        experts = [{part.expert_number for part in side} - {None} for side in (sources, converted)]
        is_apart = experts[0] == experts[1] and len(experts[0]) > _FEW_EXPERTS
        by_expert: dict[int | None, Pool] = defaultdict(lambda: Pool([], []))
        for part in sources:
            by_expert[part.expert_number if is_apart else None].sources.append(part)
        for part in converted:
            by_expert[part.expert_number if is_apart else None].converted.append(part)
        pools += by_expert.values()
    return pools, owners


def _after_search(
    outcome: Outcome, lost: Loss | None, new: Loss | None, is_beside_loss: bool, has_unreadable: bool
) -> Finding:
    """`lost` and `new` say which values of its source and of its converted part the other side lacks."""
    finding = outcome.finding
    if outcome.source and outcome.converted:
        if lost or new:
            return finding
        return unjudged(_described_relation(finding), _IN_ANOTHER_FORM)
    if outcome.converted:
        if new and (is_beside_loss or new.line is not None):
            return fault(Relation.DIFFERS, "it has values that its layer in the source lacks", f"{new} cannot be found")
        return finding if new else unjudged(Relation.REARRANGED, _IN_ANOTHER_FORM)
    if lost and has_unreadable:
        return unjudged(Relation.MISSING, "no tensor was found to hold it, but one that cannot be read may")
    if lost:
        return replace(finding, detail=f"{lost} cannot be found in its layer")
    return unjudged(Relation.REARRANGED, f"its values are in tensors of other names; {_NOT_KNOWN}")


def _described_relation(finding: Finding) -> Relation:
    is_vague = finding.relation in (Relation.DIFFERS, Relation.SHAPE, Relation.WRONG_ROWS, Relation.OTHER_TENSOR)
    return Relation.REARRANGED if is_vague else finding.relation
