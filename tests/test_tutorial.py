"""docs/tutorial.md, followed step by step."""

import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[1] / "docs/tutorial.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def run(pytester, config, name, source):
    (pytester.path / "layout-conformance.toml").write_text(config)
    (pytester.path / name).write_text(source)
    return pytester.runpytest_subprocess("-q", "--layout-conformance")


def test_the_planted_bug_is_found_and_the_fix_holds(pytester):
    faulty = run(pytester, blocks("toml")[0], "engine.py", blocks("python")[0])
    assert faulty.ret == 1 and blocks("text")[0] in faulty.stdout.str()
    before, after = (line[1:] for line in blocks("diff")[0].splitlines())
    fixed = run(pytester, blocks("toml")[0], "engine.py", blocks("python")[0].replace(before, after))
    assert fixed.ret == 0 and blocks("text")[1] in fixed.stdout.str()


def test_the_c_kernel_holds(pytester, need):
    need("cc")
    assert run(pytester, blocks("toml")[2], "kernel.c", blocks("c")[0]).ret == 0


@pytest.mark.slow
@pytest.mark.torch
def test_the_torch_kernel_holds(pytester):
    pytest.importorskip("torch", reason="see docs/reference/engines.md")
    assert run(pytester, blocks("toml")[1], "torch_engine.py", blocks("python")[1]).ret == 0
