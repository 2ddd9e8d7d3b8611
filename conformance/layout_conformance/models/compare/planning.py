"""What a recipe makes of each tensor: the name that it gets, and the steps on the way."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from ..checkpoints.wildcards import filled, matches, stars_of
from .intent import Intent
from .names import block_of, gguf_name, key_name, own_key
from .parts import TensorPart
from .recipe import GGUF, Rule
from .sizes import UnknownSizeError
from .steps import Steps

Group = dict[int | None, TensorPart]  # the tensors that share a name but for an expert's number, by that number


@dataclass(frozen=True, eq=False)
class TensorPlan:
    """How one tensor of the target is made."""

    name: str | None  # None if the recipe has no name for it
    pieces: tuple[tuple[Group, Steps], ...]  # which are joined along the outputs


def grouped(parts: Iterable[TensorPart], respelt: Mapping[str, str]) -> dict[str, Group]:
    """Returns them by their names without wrappers, as they are respelt. Two that would clash keep theirs."""
    keys = {part: (key_name(part.name, respelt), own_key(part.name)[1]) for part in parts}
    counts = Counter(keys.values())
    groups: dict[str, Group] = defaultdict(dict)
    for part, key in keys.items():
        name, expert = key if counts[key] == 1 else (part.name, None)
        groups[name][expert] = part
    return dict(groups)


def plans_for(intent: Intent, origins: dict[str, Group], present: Iterable[str]) -> list[TensorPlan]:
    """Returns a plan for each tensor of the origin. The names that are present choose between forms that both load."""
    names = set(present)
    plans = [plan for name, group in origins.items() for plan in _plans_of(intent, name, group, names)]
    by_name = {plan.name: plan for plan in plans}
    joined = []
    for name in sorted(names - by_name.keys()):
        for pattern, pieces in intent.recipe.fused.items():
            stars = stars_of(pattern, name)
            own = [filled(piece, stars) for piece in pieces] if stars is not None else []
            if own and all(each in by_name and each not in names for each in own):
                joined.append(TensorPlan(name, tuple(piece for each in own for piece in by_name.pop(each).pieces)))
                plans = [plan for plan in plans if plan.name not in own]
    return plans + joined


def _plans_of(intent: Intent, name: str, group: Group, present: set[str]) -> Iterator[TensorPlan]:
    sizes = intent.sizes.given(layer=block_of(name))
    rules = [rule for rule in intent.recipe.rules if rule.source is None or matches([rule.source], name)]
    rules = [rule for rule in rules if sizes.optional(rule.when)]
    named: dict[str | None, Rule] = {}
    for rule in rules:
        if rule.source is not None:
            named.setdefault(_name_by(rule, name, intent), rule)
    if all(rule.is_optional for rule in named.values()) and not named.keys() & present:
        named = {}
    for target, rule in named.items():
        yield TensorPlan(target, tuple((group, steps) for steps in rule.pieces))
    if not named:
        default = default_name(intent, name)
        own = (rule.pieces for rule in rules if rule.source is None and matches([rule.name], default or ""))
        yield TensorPlan(default, tuple((group, steps) for steps in next(own, ((),))))


def default_name(intent: Intent, name: str) -> str | None:
    """Returns the name that a tensor gets if no rule gives it one."""
    if intent.target.convention != GGUF or intent.keeps_convention:
        return name
    return gguf_name(name, intent.architecture)


def _name_by(rule: Rule, name: str, intent: Intent) -> str | None:
    stars = stars_of(rule.source or "", name) or []
    if rule.numbers and stars[0].isdigit():
        try:
            stars[0] = str(intent.sizes.number(f"{rule.numbers}[{int(stars[0])}]"))
        except UnknownSizeError:
            return None
    return filled(rule.name, stars)
