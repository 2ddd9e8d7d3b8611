"""What a role has besides its signature: its cases, and the bench that its subjects are put on."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from contract_fixtures.roles import Signature
from contract_fixtures.spec.contract import AnyFormat

from ...models.checkpoints.tensors import Checkpoint, FileEntry
from ...subjects.spec import SubjectSpec
from .bench import Bench
from .case import Case, Cases, Verdict


def call_standard_weight(bench: Bench) -> object:
    weight = bench.standard_weight()
    return bench.answer(weight, np.ones((1, weight.shape[1]), np.float32) if bench.multiplies else None)


@dataclass(frozen=True)
class Role:
    signature: Signature
    cases: Callable[[Bench], Cases]
    bench: type[Bench] = Bench
    own_keys: tuple[str, ...] = ()  # of a config, besides those that follow from the signature
    call_once: Callable[[Bench], object] = call_standard_weight  # for `smoke`
    # For --layout-gguf: judge a tensor of a model, in every expert or not.
    check_tensor: Callable[[Bench, Checkpoint, FileEntry, bool], Verdict] | None = None
    takes_vectors: bool = False  # a 1-D tensor is no weight, but some roles meet one
    can_check: Callable[[AnyFormat], bool] = lambda _format: True  # for `formats = "all"`
    # The cases of a converter together with a consumer, under the name given.
    pair_cases: Callable[[Bench, Bench, str], list[Case]] | None = None
    # The role that a subject with this one's name really has, if its config asks for another way to judge it.
    variant_for: Callable[[SubjectSpec], "Role | None"] = lambda _spec: None

    @property
    def name(self) -> str:
        return self.signature.operation

    @property
    def keys(self) -> tuple[str, ...]:
        """The config keys that it takes, of those that not every role does."""
        signature = self.signature
        applies = {
            "prepare": signature.holds_weights,
            "guards": bool(signature.pointers),
            "batches": signature.takes_batch,
            **dict.fromkeys(("activation_range", "activation_layout", *signature.keywords), signature.multiplies),
        }
        return (*signature.layouts, *(key for key in applies if applies[key]), *self.own_keys)
