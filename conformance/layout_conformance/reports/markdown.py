"""A run as Markdown, for the summary page of a CI job."""

import re
from collections import Counter
from collections.abc import Iterator

from .escaping import without_controls
from .records import Record
from .summary import closing_lines, summary_table
from .text import culprit, failure_text, fault_of, representatives

# With these, a report stays far below the 1 MiB that GitHub shows of a step's summary.
_FAILURES_SHOWN, _KNOWN_SHOWN, _LONGEST_BLOCK = 20, 50, 16_000
# All ASCII punctuation that can begin markup, a link, a mention or an emoji.
_MARKUP = re.compile(r"[\\`*_\[\]<>&|~#@:$!.]")


def _text(text: str) -> str:
    """On one line, and meaning nothing but itself."""
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", " ".join(without_controls(text).split()))


def _block(text: str) -> str:
    text = without_controls(text)[:_LONGEST_BLOCK]
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _code(name: str) -> str:
    """For the names of formats, subjects and faults, and for counts, none of which can hold a backtick or a bar."""
    return f"`{name}`" if name else ""


def _parts(report: Record) -> Iterator[str]:
    *closing, outcome = closing_lines(report)
    yield f"## Layout conformance: {report['outcome']}"
    yield f"{outcome.partition(': ')[2].capitalize()}."
    if table := summary_table(report):
        rows = [list(map(_code, row)) for row in table]
        yield "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])
    failures = representatives(report["cases"])
    for record in failures[:_FAILURES_SHOWN]:
        yield f"### {_code(fault_of(record))} in {_code(culprit(record))}"
        yield _block(failure_text(record))
    if len(failures) > _FAILURES_SHOWN:
        yield f"And {len(failures) - _FAILURES_SHOWN} more, which the JSON and HTML reports have."
    known = Counter(
        (each["subject"], each.get("reason", "")) for each in report["cases"] if each["outcome"] == "xfailed"
    )
    if known:
        yield "### Known failures"
        lines = (
            f"- {_code(subject)}, {count} cases: {_text(reason)}"
            for (subject, reason), count in known.most_common(_KNOWN_SHOWN)
        )
        yield "\n".join(lines)
    yield "### The run"
    yield _block("\n".join(closing))


def render_markdown(report: Record) -> str:
    return "\n\n".join(_parts(report)) + "\n"
