"""Find the parts of a model that an engine gets wrong, by asking again with models that rule the others out."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from contract_fixtures.tiny_models.architectures import KINDS, Slot
from contract_fixtures.tiny_models.model import StandIn, TinyModel

from ...running.trial.bench import Bench
from ...running.trial.engine import EngineAnswer, ask_engine
from ...subjects.base import SubjectError, Unavailable

# A change explains an error only if it leaves less than this share of it. A wide bound alone would let many fit.
MOST_LEFT = 0.5
_BRANCH_NORMS = ("attention_norm", "feed_forward_norm")


@dataclass(frozen=True, eq=False)
class WrongPart:
    """A wrong answer for a model with one branch, or with none."""

    bench: Bench
    answer: EngineAnswer

    @property
    def model(self) -> TinyModel:
        return self.answer.golden.model

    @cached_property
    def slots(self) -> list[Slot]:
        """The tensors that may be at fault."""
        branches = self.model.branches or (None,)
        return [slot for slot in self.model.shapes if slot.branch in branches and slot not in self.model.blank]

    def __str__(self) -> str:
        return " and ".join(map(str, self.model.branches)) or "the embedding, the last norm or the head"

    def _with(self, stand_in: StandIn, kinds: Iterable[str], expert: int | None = None) -> EngineAnswer | None:
        """Returns the answer with floats in place of those tensors, unless the model or the engine cannot take any.

        A stack has one type, so with `expert` the others become ordinary floats.
        """
        model = self.model
        slots = {slot for slot in self.slots if slot.kind in kinds}
        packed = {slot for slot in slots if model.format_of(slot)}
        if (packed and not model.method.can_exclude) or (stand_in is StandIn.FLOATS and not packed):
            return None
        stand_ins = frozenset((slot, stand_in) for slot in slots if expert in (None, slot.expert))
        changed = replace(model, unpacked=model.unpacked | packed, stand_ins=stand_ins)
        try:
            return ask_engine(self.bench, replace(self.answer.golden, model=changed))
        except Unavailable:
            raise
        except SubjectError:  # it may need q, k and v in one format
            return None

    @property
    def _kinds(self) -> list[str]:
        return list(dict.fromkeys(slot.kind for slot in self.slots))

    def _of_kinds(self, kinds: Iterable[str]) -> list[Slot]:
        return [slot for slot in self.slots if slot.kind in kinds]

    @cached_property
    def cure(self) -> tuple[StandIn, list[Slot]] | None:
        """The first stand-in that makes the answer right, and the tensors that it does so for."""
        matrices = [kind for kind in self._kinds if len(KINDS[kind].axes) > 1 and kind != "router"]
        trials = (
            (StandIn.FLOATS, [[kind] for kind in matrices]),
            (StandIn.FLOATS, [matrices]),
            (StandIn.UNIFORM, [[kind] for kind in self._kinds if kind != "router"]),
            (StandIn.NARROWED, [[kind] for kind in matrices]),
        )
        for stand_in, groups in trials:
            cured = [kind for kinds in groups if (it := self._with(stand_in, kinds)) and it.holds for kind in kinds]
            if cured:
                return stand_in, self._of_kinds(cured)
        return None

    def unread(self, slots: Sequence[Slot]) -> list[Slot]:
        """Returns those of the tensors that can be filled with NaN, and the answer stays as it is."""
        if self.answer.golden.length == 1:  # for one token, a right engine need not read q
            return []
        experts = {slot.expert for slot in slots}
        expert = experts.pop() if len(experts) == 1 else None
        unread = []
        for kind in dict.fromkeys(slot.kind for slot in slots):
            floats = self._with(StandIn.FLOATS, [kind]) if expert is not None else None
            before = floats or self.answer
            after = self._with(StandIn.NANS, [kind], expert)
            error = np.linalg.norm(before.found - before.golden.expected)
            if after and np.linalg.norm(after.found - before.found) < MOST_LEFT * error:
                unread.append(kind)
        return [slot for slot in slots if slot.kind in unread]

    def among_experts(self, slots: list[Slot]) -> list[Slot]:
        """Returns those of the tensors that belong to no expert, or to one that is wrong by itself."""
        golden = self.answer.golden
        wrong: set[int | None] = {None}
        for expert in {slot.expert for slot in slots} - wrong:
            with suppress(SubjectError):
                alone = replace(golden, model=self.model.with_only(self.model.branches[0], expert))
                if not ask_engine(self.bench, alone).holds:
                    wrong.add(expert)
        return [slot for slot in slots if slot.expert in wrong] or slots


@dataclass(frozen=True, eq=False)
class EngineFailure:
    bench: Bench
    answer: EngineAnswer

    @property
    def model(self) -> TinyModel:
        return self.answer.golden.model

    def _part(self, model: TinyModel) -> WrongPart:
        return WrongPart(self.bench, ask_engine(self.bench, replace(self.answer.golden, model=model)))

    @cached_property
    def parts(self) -> list[WrongPart]:
        """Each branch that is wrong by itself or, if the model is wrong with none, that."""
        model = self.model
        bare = self._part(model.with_only(None))
        # An engine that does not read a branch's last matrix is not silenced by zeros there.
        for norms in ((), _BRANCH_NORMS):
            silencers = frozenset(slot for slot in model.shapes if slot.kind in norms)
            if (self._part(replace(bare.model, blank=bare.model.blank | silencers)) if norms else bare).answer.holds:
                parts = []
                for branch in model.branches:
                    alone = model.with_only(branch)
                    others = {slot for slot in silencers if slot.branch != branch}
                    parts.append(self._part(replace(alone, blank=alone.blank | others)))
                return [part for part in parts if not part.answer.holds]
        return [bare]

    @property
    def is_outside_the_layers(self) -> bool:
        return any(not part.model.branches for part in self.parts)


def engine(failure: EngineFailure) -> list[EngineFailure]:
    return [failure]
