"""Every check of a model's keys, with or without a source, and what `--expect` makes of them."""

from collections.abc import Sequence

from contract_fixtures import ContractError

from ..checkpoints.wildcards import matches
from .checks import KeyCheck, KeyChecks
from .findings import Relation, Status
from .inspecting import inspect_keys
from .intent import Expectations, Intent
from .model import Model
from .settings import compare_settings
from .steps import IGNORED, Step
from .vocabulary import compare_tokenizers


def compare_keys(intent: Intent) -> KeyChecks:
    """Returns the comparison of settings and tokenizers, and then the checks of the converted model alone."""
    checks = KeyChecks()
    compare_settings(intent, checks)
    source = intent.source.tokenizer()
    converted = intent.converted.tokenizer()
    if not intent.converted.is_bare and intent.converted.checkpoint.architecture != "clip":
        compare_tokenizers(source, converted, checks)
    meant = intent.recipe.settings
    checks.excuse(lambda check: meant.get(check.key) == "", Relation.TOKENIZER, "the converter changes it on purpose")
    own = inspect_keys(intent.converted, converted)
    if any(check.finding.status == Status.FAULT for check in own.made):
        inherited = {_essence(check) for check in inspect_keys(intent.source, source).made}
        lacking = set(checks.not_made)
        why = "the source has the same fault"
        own.excuse(lambda check: _essence(check) in inherited or _is_lacking(check, lacking), Relation.INHERITED, why)
    checks.made += own.made
    checks.not_made += own.not_made
    return checks


def _is_lacking(check: KeyCheck, unstated: set[str]) -> bool:
    """Whether it is about an absent key that the source does not state either."""
    return check.finding.relation == Relation.MISSING and check.key in unstated


def _essence(check: KeyCheck) -> tuple[object, ...]:
    """Returns what two models' checks share if they show one fault, whatever each calls the key."""
    key = check.finding.message if check.finding.relation == Relation.TOKENIZER else check.key
    return key, check.finding.status, check.finding.relation, check.finding.detail


def _is_named(pattern: str, key: str) -> bool:
    """A pattern may leave out a key's first words, such as the architecture, or its last, as `tokenizer` does."""
    return matches([pattern, f"*.{pattern}", f"{pattern}.*", f"*.{pattern}.*"], key)


def apply_expectations(expected: Expectations, models: Sequence[Model], checks: KeyChecks) -> None:
    """Excuses the keys that are to be ignored, and refuses a pattern that names nothing."""
    names = [part.name for model in models for part in model.parts]
    ignored = [pattern for pattern, steps in expected if Step(IGNORED) in steps]
    keys = [check.key for check in checks.made] + checks.not_made
    for pattern, _ in expected:
        is_key = pattern in ignored and any(_is_named(pattern, key) for key in keys)
        if not is_key and not any(matches([pattern], name) for name in names):
            some = ", ".join(map(repr, names[:3]))
            raise ContractError(f"--expect: {pattern!r} matches no tensor of either side, such as {some}, and no key")
    why = "it was not compared, as --expect asks"
    checks.excuse(lambda check: any(_is_named(each, check.key) for each in ignored), Relation.IGNORED, why)
