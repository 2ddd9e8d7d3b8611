"""The shape of the code, as CONTRIBUTING.md draws it."""

import ast
import re
from collections import Counter
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

from layout_conformance.diagnosis.checks import CHECKS
from layout_conformance.diagnosis.faults import FAULTS
from layout_conformance.roles import ROLES

ROOT = Path(__file__).parents[1]
PACKAGES = [ROOT / "contract_fixtures", ROOT / "conformance" / "layout_conformance"]


def modules(packages):
    paths = ((package, path) for package in packages for path in package.rglob("*.py") if "templates" not in path.parts)
    return {".".join(path.relative_to(package.parent).with_suffix("").parts): path for package, path in paths}


def part_of(module):
    """Its folder. A file at the top of a package is a part of its own."""
    return module if module.count(".") == 1 else module.rpartition(".")[0]


def imports_by_part(packages, part_of=part_of):
    """Imports inside functions count too. So do those only for types, except among the codecs."""
    known, graph = modules(packages), {}
    for module, path in known.items():
        names = []
        tree = ast.parse(path.read_bytes())
        if module.startswith("contract_fixtures.formats."):
            tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
                names += [f"{base}.{each.name}" if f"{base}.{each.name}" in known else base for each in node.names]
        targets = {part_of(each) for name in names for each in (name, f"{name}.__init__") if each in known}
        graph.setdefault(part_of(module), set()).update(targets - {part_of(module)})
    return graph


GRAPH = imports_by_part(PACKAGES)


def test_no_folder_imports_one_that_imports_it_back():
    TopologicalSorter(GRAPH).prepare()
    assert "layout_conformance.running.trial" in GRAPH["layout_conformance.diagnosis"]


def test_no_files_import_each_other_in_a_circle():
    TopologicalSorter(imports_by_part(PACKAGES, part_of=str)).prepare()


def test_a_cycle_would_be_seen(tmp_path):
    for name, text in {"a/one.py": "from ..b import two", "b/two.py": "def f():\n    from kit.a.one import x"}.items():
        (tmp_path / "kit" / name).parent.mkdir(parents=True)
        (tmp_path / "kit" / name).write_text(text)
    with pytest.raises(CycleError):
        TopologicalSorter(imports_by_part([tmp_path / "kit"])).prepare()


def test_what_an_engine_publishes_needs_nothing_of_the_plugin():
    used = {target for part, targets in GRAPH.items() if part.startswith("contract_fixtures") for target in targets}
    assert [target for target in used if not target.startswith("contract_fixtures")] == []


@pytest.mark.parametrize("folder", ["subjects", "running", "diagnosis", "config"])
def test_shared_code_names_no_role(folder):
    paths = list((PACKAGES[1] / folder).rglob("*.py"))
    assert paths
    for path in paths:
        strings = {node.value for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Constant)}
        assert not strings & set(ROLES), path


@pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.name)
def test_the_map_has_every_part_and_no_other(package):
    page = (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")
    table = page.partition(f"| in `{package.relative_to(ROOT).as_posix()}/` |")[2].partition("\n\n")[0]
    named = {name for cell in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE) for name in re.findall("`(.*?)`", cell)}
    files = {path.name for path in package.glob("[!_]*.py")}
    folders = {f"{path.parent.relative_to(package).as_posix()}/" for path in package.glob("*/**/__init__.py")}
    assert files | folders <= named
    assert [name for name in named if not (package / name).exists()] == []


def test_each_class_name_has_one_meaning():
    trees = (ast.parse(path.read_bytes()) for path in modules(PACKAGES).values())
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []


def test_each_fault_that_a_check_lists_has_a_meaning():
    assert {fault for check in CHECKS for fault in check.faults} <= set(FAULTS)
    assert len({check.name for check in CHECKS}) == len(CHECKS)
