"""Where there is no recipe, find the rules that the converted model seems to follow, and write them as one."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from .checks import KeyChecks, shown
from .findings import Status
from .guessing import guess_steps
from .intent import Intent
from .limits import KEPT_SHARE
from .names import block_of, key_name, own_key
from .pairs import BY_NAME, BY_VALUE, Outcome, Pairing
from .parts import TensorPart
from .recipe import ANY, GGUF, Rule
from .steps import CUT, Step, Steps, applied, spelling, step

RECIPE_HEADER = """\
# What `layout-conformance compare` saw. A change that the converter forgot is missing here too, and one that it should
# not have made is here. Check each rule against what the loader expects, and then give this file with --recipe.
"""
_MOST_TRIED = 64  # sources for one tensor, and tensors of one layer. More are left to the search by rows.
_MOST_LAYERS = 2  # that are tried for one kind of tensor, since the first may be damaged

RulePatterns = tuple[str, str]  # a rule's `name` and `from`


def _patterns(intent: Intent, source: TensorPart, converted: TensorPart) -> RulePatterns:
    """Returns a rule's `name` and `from` for these two, with `*` for a layer that they share."""
    name = converted.name if intent.target.convention == GGUF else own_key(converted.name)[0]
    origin = key_name(source.name, intent.recipe.respelt)
    layer = block_of(origin)
    if layer is None or f".{layer}." not in name:
        return name, origin
    return name.replace(f".{layer}.", ".*.", 1), origin.replace(f".{layer}.", ".*.", 1)


def _firsts(intent: Intent, parts: Iterable[TensorPart]) -> dict[int | None, list[TensorPart]]:
    """Returns by layer the parts that can be read, and of experts only the first."""
    by_layer = defaultdict(list)
    for part in parts:
        if part.view and not part.expert_number:
            by_layer[intent.layer(part)].append(part)
    return by_layer


def _in_fractions(steps: Steps, source: TensorPart) -> Iterator[Step]:
    """Returns them with a cut's ends in terms of its axis, where they are its half or its whole."""
    for at, each in enumerate(steps):
        if each.kind == CUT:
            axis, start, stop, *stride = each.arguments
            length = applied(source, steps[:at]).dims[int(axis)]
            words = {str(length): "size", f"{length / 2:g}": "size//2"}
            yield Step(CUT, (axis, words.get(start, start), words.get(stop, stop), *stride))
        else:
            yield each


class _Guesses:
    """The steps for each kind of tensor. The first layer that any steps explain decides."""

    def __init__(self, intent: Intent) -> None:
        self._intent = intent
        self._tries: Counter[RulePatterns] = Counter()
        self.steps: dict[RulePatterns, Steps] = {}
        self.shares: dict[RulePatterns, float] = {}  # of its source, that each takes

    def attempt(self, source: TensorPart, converted: TensorPart, is_thorough: bool) -> bool:
        """Returns whether there are steps for such a pair."""
        patterns = _patterns(self._intent, source, converted)
        self._tries[patterns] += 1
        if patterns in self.steps or self._tries[patterns] > _MOST_LAYERS:
            return patterns in self.steps
        split: Steps = ()
        if converted.is_stack and not _has_experts(source) and source.dims[0] % converted.dims[0] == 0:
            split = (step("split", 0, converted.dims[0]),)  # a matrix that becomes one for each head
        before = applied(source, split)
        if _has_experts(before) != _has_experts(converted):
            return False
        before = before.entries()[0]
        after = converted.entries()[0]
        steps = guess_steps(before, after, is_thorough and not _has_experts(converted))
        if steps is not None:
            self.steps[patterns] = (*split, *_in_fractions(steps, before))
            self.shares[patterns] = after.size / before.size
        return steps is not None


def _has_experts(part: TensorPart) -> bool:
    return part.is_stack or part.expert_number is not None


def seen_rules(pairing: Pairing) -> tuple[Rule, ...]:
    """Returns a rule for each kind of tensor that some steps explain, unless they leave much of its source unused."""
    intent = pairing.intent
    guesses = _Guesses(intent)
    for pair in pairing.pairs:
        is_plain = pair.paired_by == BY_NAME and not (pair.steps or pair.converted.piece or pair.converted.expert)
        if is_plain and pair.source.view and pair.converted.view and intent.stated(pair.converted, pair.source) is None:
            guesses.attempt(pair.source, pair.converted, is_thorough=True)
    named = set(guesses.steps)
    sources = _firsts(intent, (each.part for each in pairing.sources))
    for layer, parts in _firsts(intent, pairing.converted).items():
        for part in parts[:_MOST_TRIED]:
            any(guesses.attempt(source, part, is_thorough=False) for source in sources[layer][:_MOST_TRIED])
    used: dict[str, float] = defaultdict(float)
    for (_, origin), share in guesses.shares.items():
        used[origin] += share
    rules = []
    for (name, origin), steps in guesses.steps.items():
        if (name, origin) in named and steps and used[origin] >= KEPT_SHARE:
            rules.append(Rule(name, None, (steps,)))
        elif (name, origin) not in named and math.isclose(used[origin], 1):
            rules.append(Rule(name, origin, (steps,)))
    return tuple(rules)


def recipe_text(intent: Intent, outcomes: list[Outcome], checks: KeyChecks) -> str:
    """Returns a recipe in TOML. What no rule explains is listed in comments, so that it stays unjudged or wrong."""
    rules = list(intent.seen)
    for pair in (each.pair for each in outcomes if each.pair and each.pair.paired_by == BY_VALUE):
        name, origin = _patterns(intent, pair.source, pair.converted)
        rules.append(Rule(name, origin, (pair.steps,)))
    types = intent.origin.model_types
    name = "-".join([*types[:1], *filter(None, [intent.target.checkpoint.architecture])]) or "model"
    like = intent.recipe.name
    lines = [f"[{intent.target.convention}.{_quoted(name)}]"]
    lines += [f"model_types = {_quoted(types[:1])}"] if types else []
    lines += [f"architecture = {_quoted(intent.architecture or '')}"] if intent.target.convention == GGUF else []
    lines += [f"like = {_quoted(like)}"] if like != ANY else []
    lines.append("tensors = [")
    for rule in dict.fromkeys(rules):
        keys = {"name": rule.name, "from": rule.source, "steps": spelling(rule.pieces[0]) if rule.pieces[0] else None}
        lines.append(f"  {{ {', '.join(f'{key} = {_quoted(text)}' for key, text in keys.items() if text)} }},")
    return "\n".join([*lines, "]", *_own_settings(intent, checks), *_unexplained(outcomes), ""])


def _own_settings(intent: Intent, checks: KeyChecks) -> Iterator[str]:
    """Returns a line for each key of a GGUF that is not what the source's settings usually give."""
    by_full_key = {intent.target.full_key(key): key for key in intent.recipe.settings}
    for check in checks.made:
        if check.key in by_full_key and check.finding.status == Status.UNJUDGED:
            text = "" if check.found is None or isinstance(check.found, list) else repr(check.found)
            line = f"settings.{_quoted(by_full_key[check.key])} = {_quoted(text)}"
            yield f"{line}  # the config gives {shown(check.meant)}"


def _unexplained(outcomes: list[Outcome]) -> Iterator[str]:
    lines: dict[str, None] = {}
    for outcome in outcomes:
        if outcome.finding.status != Status.HOLDS and not (outcome.reading and not outcome.reading.failed):
            layer = block_of(outcome.part.name)
            name = outcome.part.name.replace(f".{layer}.", ".*.", 1)
            lines[f"# No rule was found for {_quoted(name)} ({outcome.finding.relation})."] = None
    yield from lines


def _quoted(value: str | list[str]) -> str:
    """JSON's strings are TOML's, but for one control character and the escapes of characters outside ASCII."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
