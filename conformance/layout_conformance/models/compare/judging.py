"""Compare two models: pair their parts, read every pair, and explain those that do not hold."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from contract_fixtures import ContractError
from contract_fixtures.spec.contract import Contract

from . import limits
from .explaining import Lookalikes, WrongPair, explain, right_as
from .findings import Finding, Relation, Status, fault, note, unjudged, worst
from .folding import Layer, unfold
from .guessing import RowSample, guess_steps
from .inferring import seen_rules
from .intent import Intent
from .leftovers import IS_IGNORED, unpaired, without_padding
from .limits import Method
from .measuring import measure, rows_to_read
from .names import EMBEDDING, HEAD, block_of
from .pairing import pair_up
from .pairs import BY_VALUE, TIED, Outcome, Pair, Pairing
from .reading import Reading, Standard
from .recipe import GGUF, TRANSFORMERS
from .steps import SCALED, SHIFTED, applied, relation_of
from .unknown import without_recipe
from .views import spread_rows
from .workers import Workers

_PROBED_PAIRS = 24
_OF_ANY_VALUES = (Relation.NOT_FINITE, Relation.ZEROS, Relation.DIALECT, Relation.MALFORMED)  # rotated or not
_FOLDED = note(Relation.FOLDED, "it holds the source with factors that a neighbour cancels")
_FOLDED_SOMEHOW = unjudged(Relation.FOLDED, "a neighbour cancels its factors, but what else they reach is not known")
_ROTATED = unjudged(Relation.ROTATED, "the config declares a rotation (`transform_config`), which is not undone")
_UNNAMED_METHOD = unjudged(
    Relation.DIFFERS, "its codes are not the nearest, as after GPTQ, but no such method is named; see --calibrated"
)


@dataclass(frozen=True)
class Judgement:
    """Of one converted file or folder."""

    intent: Intent
    outcomes: list[Outcome]


def planned(intent: Intent, contract: Contract) -> Pairing:
    """Returns the pairs by the recipe, or by the rules that the converted model seems to follow."""
    pairing = pair_up(intent, contract)
    if not intent.has_recipe and not intent.is_reversed and (seen := seen_rules(pairing)):
        pairing = pair_up(replace(intent, seen=seen), contract)
        # In layers of another kind, a rule that was seen in one layer may not apply.
        whole = {pair.source.name for pair in pairing.pairs if not pair.cuts}
        pairing.sources = [
            each for each in pairing.sources if each.part.name not in whole or each.part.expert is not None
        ]
    if not intent.is_rotated:
        _refuse_unrelated(pairing)
    return pairing


def values_to_read(pair: Pair, is_sample: bool) -> int:
    return len(rows_to_read(pair.converted, is_sample)) * pair.converted.shape[1]


def _read(task: tuple[Pair, Standard]) -> Reading | None:
    pair, standard = task
    return measure(pair.wanted, pair.converted, standard) if pair.wanted else None


class Judge:
    def __init__(self, pairing: Pairing, contract: Contract, workers: Workers, is_sample: bool) -> None:
        self._pairing = pairing
        self._intent = pairing.intent
        self._contract = contract
        self._workers = workers
        self._unwatched = Workers(workers.jobs)  # for second readings, which the progress bar has not counted
        self._standard = Standard(self._intent.method, is_sample=is_sample)
        trimmed = [without_padding(pair, self._intent) for pair in pairing.pairs]
        self._pairs = [pair for pair, _ in trimmed]
        self._paddings = [finding for _, finding in trimmed]
        self._readings: dict[int, Reading | None] = {}
        self._folds: dict[int, Finding] = {}

    def judgement(self) -> Judgement:
        intent = self._intent
        compared = [at for at, pair in enumerate(self._pairs) if not intent.is_ignored(pair.converted, pair.source)]
        self._readings = self._read_all(compared, self._standard, self._workers)
        self._undo_folds()
        lookalikes = self._lookalikes()
        outcomes = [self._outcome(at, lookalikes) for at in range(len(self._pairs))]
        self._allow_for_unnamed_method(outcomes)
        outcomes += unpaired(self._pairing)
        return Judgement(intent, without_recipe(intent, outcomes, self._unwatched))

    def _read_all(self, numbers: Sequence[int], standard: Standard, workers: Workers) -> dict[int, Reading | None]:
        tasks = [(self._pairs[at], self._standard_for(self._pairs[at], standard)) for at in numbers]
        sizes = [values_to_read(pair, standard.is_sample) for pair, _ in tasks]
        return dict(zip(numbers, workers.map(_read, tasks, sizes), strict=True))

    def _standard_for(self, pair: Pair, standard: Standard) -> Standard:
        if pair.is_folded:
            return replace(standard, doubt=pair.fold_doubt)
        if any(each.kind == SCALED for each in pair.steps) and self._intent.target.convention != GGUF:
            return replace(standard, doubt=limits.NARROW_PRODUCT)
        if not (pair.wanted and pair.wanted.arithmetic):
            return standard
        shift = sum(abs(each.numbers[0]) for each in pair.steps if each.kind == SHIFTED)
        return replace(standard, doubt=limits.FLOAT32_ARITHMETIC, floor=shift * limits.FLOAT32_ARITHMETIC)

    def _failed(self) -> list[int]:
        return [at for at, reading in self._readings.items() if reading and reading.failed]

    def _undo_folds(self) -> None:
        """Reads again, with their folds, the layers in which a tensor has failed."""
        intent = self._intent
        suspects = {block_of(self._pairs[at].name) for at in self._failed()} - {None}
        by_layer = defaultdict(list)
        for at in self._readings:
            if (layer := block_of(self._pairs[at].name)) in suspects and not intent.tower_of(self._pairs[at].source):
                by_layer[layer].append(at)
        if not by_layer or intent.is_rotated:
            return
        shift = intent.norm_shift
        head_size = intent.sizes.optional("head_size")
        layers = [
            Layer([self._pairs[at] for at in each], self._standard, shift, head_size) for each in by_layer.values()
        ]
        sizes = [sum(pair.converted.size for pair in layer.pairs) for layer in layers]
        for numbers, folded in zip(by_layer.values(), self._unwatched.map(unfold, layers, sizes), strict=True):
            for number, pair in folded.pairs.items():
                if folded.readings[number].failed and not intent.has_recipe:
                    continue  # what looked like a fold may be a change that is meant
                self._pairs[numbers[number]] = pair
                self._readings[numbers[number]] = folded.readings[number]
                self._folds[numbers[number]] = _FOLDED if folded.is_certain else _FOLDED_SOMEHOW

    def _lookalikes(self) -> Lookalikes:
        if all(reading and not reading.failed for reading in self._readings.values()):
            return Lookalikes([])
        planned = [(pair.source, pair.steps) for pair in self._pairing.pairs]
        planned += [(each.part, each.steps) for each in self._pairing.sources]
        return Lookalikes([applied(part, form) for part, steps in planned for form in {(), steps} if part.view])

    def _outcome(self, at: int, lookalikes: Lookalikes) -> Outcome:
        pair = self._pairs[at]
        if at not in self._readings:
            return Outcome(pair.name, pair.source, pair.converted, IS_IGNORED, pair)
        reading = self._readings[at]
        problem = pair.converted.problem
        if reading and not reading.failed:
            finding = self._folds.get(at) or _held(pair, reading)
            problem = right_as(problem, pair.converted) if problem and problem.status != Status.HOLDS else None
            finding = worst(problem, self._misnamed(pair), self._paddings[at], finding)
        elif pair.problem or not (pair.source.view and pair.converted.view):
            finding = worst(problem, pair.problem, _of_source(pair.source.problem))
        else:
            explained = explain(WrongPair(pair, reading, self._standard, lookalikes, self._contract))
            finding = worst(self._in_context(explained, pair), problem, self._paddings[at])
        return Outcome(
            pair.name, pair.source, pair.converted, worst(finding, _of_source(pair.source.problem)), pair, reading
        )

    def _misnamed(self, pair: Pair) -> Finding | None:
        intent = self._intent
        if pair.paired_by != BY_VALUE:
            return None
        layers = {intent.layer(pair.source), intent.layer(pair.converted)}
        if len(layers - {None}) > 1:
            finding = fault(Relation.OTHER_TENSOR, "it holds another layer's values", f"those of {pair.source.label}")
            return replace(finding, other=pair.source.label)
        if not intent.has_recipe_for(pair.source):
            return None
        is_gguf = intent.converted.convention == GGUF
        detail = f"it holds {pair.source.label}" + (f", which should be {pair.name}" if is_gguf else "")
        if not (intent.converted.checkpoint.architecture or intent.converted.model_types):
            return unjudged(Relation.MISNAMED, "it has another name, and nothing says which loader it is for", detail)
        finding = fault(Relation.MISNAMED, "its values are right, but the loader will not look for that name", detail)
        return replace(finding, other=pair.source.label)

    def _in_context(self, finding: Finding, pair: Pair) -> Finding:
        intent = self._intent
        if finding.status != Status.FAULT or finding.relation in _OF_ANY_VALUES:
            return finding
        if intent.is_rotated:
            return _ROTATED
        if pair.is_folded:
            return replace(finding, message=f"with its layer's fold undone, {finding.message}")
        is_own_head = pair.paired_by == TIED and self._pairing.usual_name(pair.source) == HEAD
        if is_own_head and finding.relation in (Relation.DIFFERS, Relation.OTHER_TENSOR):
            message = "the converted model ties its head to this embedding, but the source has a head of its own"
            return fault(Relation.TIED_HEAD, message, pair.source.name)
        embeddings = (each.source.label for each in self._pairs if each.name == EMBEDDING)
        if pair.name == HEAD and finding.other is not None and finding.other in embeddings:
            return replace(finding, message="it holds another tensor's values, as if the head were tied")
        is_packed_now = (pair.source.module is None) != (pair.converted.module is None)
        is_between_folders = intent.keeps_convention and intent.target.convention == TRANSFORMERS
        if finding.relation == Relation.TRANSPOSED and is_packed_now and is_between_folders and not intent.is_familiar:
            return unjudged(Relation.TRANSPOSED, "it is transposed, as quantizers leave some layers; no recipe says so")
        return finding

    def _allow_for_unnamed_method(self, outcomes: list[Outcome]) -> None:
        """If most of the model is as GPTQ would leave it, the user is asked. It never holds for that."""
        packed = sum(pair.converted.module is not None for pair in self._pairs)
        suspects = [at for at in self._failed() if _may_be_calibrated(outcomes[at])]
        if self._standard.method == Method.COMPENSATED or 2 * len(suspects) <= packed:
            return
        again = self._read_all(suspects, replace(self._standard, method=Method.COMPENSATED), self._unwatched)
        passing = [at for at, reading in again.items() if reading and not reading.failed]
        for at in passing if 2 * len(passing) > packed else ():
            outcomes[at] = replace(outcomes[at], finding=_UNNAMED_METHOD)


def _may_be_calibrated(outcome: Outcome) -> bool:
    part = outcome.part
    reading = outcome.reading
    if reading is None or part.module is None or part.problem or outcome.finding.amount is not None:
        return False
    is_widespread = reading.wrong_values > limits.MOVED_RUNS * reading.rows_read * part.shape[1]
    return is_widespread and outcome.finding.status == Status.FAULT


def _held(pair: Pair, reading: Reading) -> Finding:
    if reading.rounded_to:
        return note(
            Relation.SAME, f"it was rounded to {reading.rounded_to} before it was stored as {pair.converted.type}"
        )
    return note(relation_of(pair.steps or pair.cuts))


def _of_source(problem: Finding | None) -> Finding | None:
    """A source that cannot be read as declared is no fault of the conversion."""
    if problem is None or problem.status == Status.HOLDS:
        return None
    return replace(problem, status=Status.UNJUDGED, message=f"in the source, {problem.message}")


def _refuse_unrelated(pairing: Pairing) -> None:
    """Before the long read, look for one pair that resembles. Constant tensors prove nothing either way."""
    readable = [pair for pair in pairing.pairs if pair.source.view and pair.converted.view]
    if pairing.pairs and not readable:
        return
    vectors = [pair for pair in readable if pair.converted.is_vector]
    matrices = [pair for pair in readable if not pair.converted.is_vector]
    probed = [each[at] for each in (vectors, matrices) for at in spread_rows(len(each), _PROBED_PAIRS)]
    has_doubt = not pairing.pairs
    for pair in probed:
        probe = RowSample.of(pair.converted)
        wanted = probe.read(pair.wanted)
        if wanted is not None and (np.ptp(wanted) == 0 or np.ptp(probe.found) == 0):
            continue
        if wanted is not None and abs(np.corrcoef(wanted.reshape(-1), probe.found.reshape(-1))[0, 1]) > limits.RELATED:
            return
        if guess_steps(pair.source, pair.converted, is_thorough=True) is not None:
            return
        has_doubt = True
    if has_doubt:
        why = (
            "no tensor that was tried resembles its namesake"
            if pairing.pairs
            else "they share no tensor, by name or by value"
        )
        raise ContractError(f"{pairing.intent.converted.path} is unrelated to {pairing.intent.source.path}: {why}")
