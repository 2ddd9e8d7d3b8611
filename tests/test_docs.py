"""The manual is true. Pages whose examples need a toolchain or an engine are also run by those features' tests."""

import json
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import click
import pytest
import yaml
from click.testing import CliRunner

from contract_fixtures.spec.schema import SCHEMAS
from generated_docs import PAGES, regenerate
from layout_conformance.cli import main
from layout_conformance.diagnosis.faults import RULES

ROOT = Path(__file__).parents[1]
ALL = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]
each_page = pytest.mark.parametrize("page", ALL, ids=lambda page: page.relative_to(ROOT).as_posix())


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_generated_tables_are_current(page):
    assert "<!-- generated" in text_of(page)
    assert text_of(page) == regenerate(text_of(page)), "run python tests/generated_docs.py"


@pytest.mark.parametrize("rule", RULES)
def test_failures_quote_the_normative_rules(rule):
    stated = re.search(rf"^{rule}\. (.*(?:\n   .*)*)", text_of("docs/reference/packed-weight-layout.md"), re.MULTILINE)[
        1
    ]
    assert RULES[rule] in " ".join(stated.replace("`", "").split())


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text_of(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", text_of(path), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_readme_lists_every_page():
    pages = {page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md")}
    assert pages - set(re.findall(r"\]\(([^)#]*)", text_of("README.md"))) == set()


def test_every_config_key_option_and_command_is_documented(pytester):
    page = text_of("docs/reference/configuration.md") + text_of("docs/reference/running.md")
    schema = json.loads((SCHEMAS / "config.schema.json").read_text())
    options = set(re.findall(r"--layout-[a-z-]+", pytester.runpytest("--help").stdout.str()))
    names = [*schema["$defs"]["subject"]["properties"], *main.list_commands(None), *options]
    assert [name for name in names if not re.search(rf"`(pytest )?{name}\b", page)] == []
    assert set(re.findall(r"--layout-[a-z][a-z-]+", "".join(map(text_of, ALL)))) == options


def test_every_command_line_in_the_docs_has_real_commands_and_options():
    lines = re.findall(r"(?<![\w-])layout-conformance ([a-z][^`\n#]*)", "".join(map(text_of, ALL)))
    assert len(lines) > 15
    for line in lines:
        command, words = main, shlex.split(line.replace("…", ""))
        while isinstance(command, click.Group) and words:
            command = command.get_command(None, words.pop(0))
            assert command, line
        assert {word for word in words if word.startswith("--")} <= {n for p in command.params for n in p.opts}, line


def test_data_blocks_parse():
    for language, parse in (("toml", tomllib.loads), ("json", json.loads), ("yaml", yaml.safe_load)):
        parsed = [parse(block) for page in ALL for block in blocks(page, language)]
        assert parsed
        assert all(parsed)


def test_library_examples_run():
    examples = blocks("docs/reference/library.md", "python")
    assert len(examples) == 3
    for example in examples:
        exec(example, {})


@pytest.mark.parametrize(
    ("page", "index"),
    [
        ("README.md", 0),
        ("docs/reference/configuration.md", 0),
        ("docs/how-to/loaders-and-quantizers.md", 0),
        ("docs/how-to/tensor-formats.md", 0),
        ("docs/how-to/experts-and-shards.md", 0),
    ],
)
def test_example_configs_pass(pytester, page, index):
    assert CliRunner().invoke(main, ["init"]).exit_code == 0
    (pytester.path / "layout-conformance.toml").write_text(blocks(page, "toml")[index])
    for adapter in blocks(page, "python"):
        (pytester.path / "adapter.py").write_text(adapter)
    result = pytester.runpytest_subprocess("--layout-conformance", "--layout-level", "quick")
    assert result.ret == 0


def test_the_readmes_failure_is_real(pytester):
    shutil.copytree(ROOT / "examples/incidents/relabelled", pytester.path, dirs_exist_ok=True)
    result = pytester.runpytest_subprocess("--layout-conformance", "-k", "engine and narrow")
    assert blocks("README.md", "text")[0] in result.stdout.str()


def test_the_readmes_commands_are_the_ones_that_run(pytester, monkeypatch):
    example, tests = (block.strip() for block in blocks("README.md", "sh")[:2])
    assert tests in text_of(".ci/run")
    monkeypatch.chdir(ROOT)
    result = pytester.runpytest_subprocess(*example.rpartition("pytest")[2].split(), "-p", "no:cacheprovider")
    assert result.ret == 0
    result.stdout.fnmatch_lines(["Q4_0 *ok (*"])
