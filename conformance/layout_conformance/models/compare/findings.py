"""What can be found about a tensor."""

from dataclasses import dataclass
from enum import StrEnum


class Status(StrEnum):
    """The worst first."""

    FAULT = "fault"
    UNJUDGED = "unjudged"
    HOLDS = "holds"


class Relation(StrEnum):
    """What the converted values are to the source's. docs/reference/relations.md describes each."""

    SAME = "same"
    TRANSPOSED = "transposed"
    PERMUTED = "permuted"
    REORDERED = "reordered"
    REARRANGED = "rearranged"
    OTHER_TENSOR = "other-tensor"
    SCALED = "scaled"
    SHIFTED = "shifted"
    SHIFTED_BY_STEP = "shifted-by-step"
    MAPPED = "mapped"
    WRONG_ROWS = "wrong-rows"
    WRONG_COLUMNS = "wrong-columns"
    WRONG_BLOCKS = "wrong-blocks"
    ZEROS = "zeros"
    UNDERFLOW = "underflow"
    NOT_FINITE = "not-finite"
    DIFFERS = "differs"
    SHAPE = "shape"
    MISSING = "missing"
    MISNAMED = "misnamed"
    TIED_HEAD = "tied-head"
    DIALECT = "dialect"
    MALFORMED = "malformed"
    COLUMN_SCALED = "column-scaled"
    FOLDED = "folded"
    ROTATED = "rotated"
    EXTRA = "extra"
    PADDED = "padded"
    FINER = "finer"
    UNREADABLE = "unreadable"
    IGNORED = "ignored"
    SETTING = "setting"
    TOKENIZER = "tokenizer"
    SCALE = "scale"
    INHERITED = "inherited"


@dataclass(frozen=True)
class Finding:
    status: Status
    relation: Relation
    message: str = ""
    detail: str = ""  # what is particular to one tensor, so that findings with one message can be shown together
    rows: tuple[int, ...] = ()  # the first that are wrong
    columns: tuple[int, ...] = ()
    other: str | None = None  # the label of the source's tensor that it holds instead
    amount: float | None = None  # the one factor or shift that it was found to have


def fault(relation: Relation, message: str, detail: str = "") -> Finding:
    return Finding(Status.FAULT, relation, message, detail)


def unjudged(relation: Relation, message: str, detail: str = "") -> Finding:
    return Finding(Status.UNJUDGED, relation, message, detail)


def note(relation: Relation, message: str = "", detail: str = "") -> Finding:
    return Finding(Status.HOLDS, relation, message, detail)


def worst(*findings: Finding | None) -> Finding:
    """Returns the first of the worst status. At least one must be given."""
    return min(filter(None, findings), key=lambda finding: list(Status).index(finding.status))
