"""The script that makes the table of docs/reference/engines.md, with no engine."""

import runpy
from fnmatch import fnmatchcase
from pathlib import Path
from types import SimpleNamespace

import pytest

from layout_conformance.config.load import load_config

EXAMPLES = Path(__file__).parents[1] / "examples"
TABLE = SimpleNamespace(**runpy.run_path(EXAMPLES / "engines_table.py"))
CANDLE = next(row for row in TABLE.ROWS if row.engine == "candle")


def case(outcome, format="Q4_0", **keys):
    return {"id": f"qmatmul/{format}/wide/4x96/b1", "subject": "qmatmul", "format": format, "outcome": outcome, **keys}


def test_a_row_counts_what_was_checked_and_shows_failures():
    cases = [
        case("passed", tolerance_used=0.25),
        case("xfailed"),
        case("failed"),
        case("error"),
        case("skipped", "F16"),
    ]
    assert TABLE.cells(CANDLE, {"cases": cases})[2:] == ("matmul", "1", "1", "1, and **2 others**", "25%")


def test_a_run_of_one_engine_keeps_the_other_rows():
    page = TABLE.PAGE.read_text(encoding="utf-8")
    before = TABLE.table(page, []).splitlines()
    after = TABLE.table(page, [TABLE.cells(CANDLE, {"cases": [case("passed")]})]).splitlines()
    assert [line for line in after if "[candle]" not in line] == [line for line in before if "[candle]" not in line]
    assert sum(line.endswith("| matmul | 1 | 1 | 0 | bytes compared |") for line in after) == 1


@pytest.mark.parametrize("folder", TABLE.FOLDERS)
def test_every_subject_is_in_one_row(folder):
    rows = [row for row in TABLE.ROWS if row.folder == folder]
    for name in load_config(EXAMPLES / folder / "layout-conformance.toml").subjects:
        assert sum(any(fnmatchcase(name, pattern) for pattern in row.subjects) for row in rows) == 1, name


def test_the_page_has_one_table_to_replace():
    assert len(TABLE.TABLE.findall(TABLE.PAGE.read_text(encoding="utf-8"))) == 1
