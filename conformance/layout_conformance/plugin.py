"""The pytest plugin's options. Every pytest run imports this, so the rest loads only when it is asked for."""

import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

from . import last_run
from .config.discovery import CONFIG_NAME, config_for, find_config, is_config
from .errors import ConfigError

OPTIONS = ("layout_conformance", "layout_report", "layout_repro", *last_run.CHOOSE_CASES)


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("layout-conformance", "packed-weight layout conformance").addoption
    add("--layout-conformance", action="store_true", help=f"run the cases of the nearest {CONFIG_NAME}")
    add("--layout-level", choices=("quick", "standard", "thorough"), help="trade time for breadth (default: standard)")
    add("--layout-report", action="append", metavar="FILE", help="write a .json, .html or .md report; may be repeated")
    add("--layout-repro", metavar="DIR", help="save each failure's inputs and results there, in bundle form")
    add("--layout-bundle", metavar="PATH", help="take the fixtures from this vendored bundle")
    add("--layout-fuzz", type=int, metavar="N", help="also search N shapes and contents for each subject and format")
    add("--layout-fuzz-seed", type=int, metavar="SEED", help="the seed of that search (default: 0)")
    add("--layout-gguf", metavar="MODEL", help="also check one tensor of each format and shape in this GGUF model")
    add("--layout-gguf-all", action="store_true", help="with --layout-gguf: every tensor")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Even a conftest.py that cannot be imported must not leave an old report behind."""
    with _as_usage_error():
        _clear_reports(early_config.known_args_namespace, early_config.invocation_params.dir)


def pytest_configure(config: pytest.Config) -> None:
    with _as_usage_error():
        here = config.invocation_params.dir
        if not hasattr(config, "workerinput"):
            _clear_reports(config.option, here)
        path = _config_to_run(config)
        if path is None:
            return
        from .collection import Conformance

        config.pluginmanager.register(Conformance(config, path), "layout-conformance-run")
    # An argument that names the file or a folder above it already collects it. Twice would run the cases twice.
    if not any(path.is_relative_to(argument) for argument in _arguments(config)):
        config.args.append(str(path))


@contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        from .reports.escaping import printable

        raise pytest.UsageError(printable(str(error))) from None


def _clear_reports(option: Namespace, here: Path) -> None:
    if option.layout_report and not (option.collectonly or option.help):
        from .reports.files import clear_reports

        clear_reports([here / name for name in option.layout_report])


def _arguments(config: pytest.Config) -> list[Path]:
    here = config.invocation_params.dir
    return [Path(os.path.normpath(here / argument.partition("::")[0])) for argument in config.args]


def _config_to_run(config: pytest.Config) -> Path | None:
    if config.option.help:
        return None
    here, given = config.invocation_params.dir, (getattr(config.option, name) for name in OPTIONS)
    is_asked = any(value is not None and value is not False for value in given)
    names_files = config.args_source == config.ArgsSource.ARGS
    failed_before = last_run.configs_with_failures(config)
    to_repeat = [path for path in failed_before if not names_files or any(map(path.is_relative_to, _arguments(config)))]
    if any(is_config(path) for path in _arguments(config)) or (is_asked and names_files):
        path = config_for(_arguments(config), here)
    elif is_asked:
        path = find_config([here, *_arguments(config)])
    elif to_repeat:
        path = config_for(to_repeat, here)
    else:
        return None
    if path in failed_before:
        last_run.restore_options(config, path)
    return path
