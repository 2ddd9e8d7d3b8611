"""Hand an engine a tiny model on disk, and keep its logits beside the right ones."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from contract_fixtures.arrays import Array
from contract_fixtures.tiny_models.architectures import WORDS
from contract_fixtures.tiny_models.bounds import Golden
from contract_fixtures.tiny_models.plan import write_model

from ...subjects.base import Question
from .bench import Bench


@dataclass(frozen=True, eq=False)
class EngineAnswer:
    golden: Golden
    found: Array

    @cached_property
    def share(self) -> float:
        return self.golden.share(self.found)

    @property
    def holds(self) -> bool:
        return self.share <= 1

    def summary(self) -> str:
        error = self.golden.error(self.found)
        bound = self.golden.bound
        return (
            f"the logits are off by {error.whole:.2%}, and one token's by {error.token:.2%}, where "
            f"{bound.whole:.2%} and {bound.token:.2%} are allowed"
        )


def ask_engine(bench: Bench, golden: Golden) -> EngineAnswer:
    model = golden.model
    shape = (WORDS, model.architecture.hidden)
    # On Windows a file cannot be removed while the subject still maps it.
    with TemporaryDirectory(prefix="layout-conformance-", ignore_cleanup_errors=True) as folder:
        path = write_model(model, Path(folder).absolute())
        # The line protocol sends them in this order, so that the path is all the rest of the payload.
        question = Question({"tokens": golden.tokens, "path": path}, model.format.name, shape, golden.length)
        return EngineAnswer(golden, bench.ask(question)["logits"])
