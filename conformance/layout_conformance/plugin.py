"""The pytest plugin's options. Every pytest run imports this, so the rest loads only when it is asked for."""

import os
from pathlib import Path

import pytest

from .config.discovery import CONFIG_NAME, PYPROJECT, find_config, is_config
from .errors import ConfigError


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("layout-conformance", "packed-weight layout conformance").addoption
    add("--layout-conformance", action="store_true", help=f"run the cases of the nearest {CONFIG_NAME}")
    add("--layout-level", choices=("quick", "standard", "thorough"), help="trade time for breadth (default: standard)")
    add("--layout-report", action="append", metavar="FILE", help="write a .json or .html report; may be repeated")
    add("--layout-repro", metavar="DIR", help="save each failure's inputs and results there, in bundle form")
    add("--layout-bundle", metavar="PATH", help="take the fixtures from this vendored bundle")
    add("--layout-fuzz", type=int, metavar="N", help="also search N shapes and contents for each subject and format")
    add("--layout-fuzz-seed", type=int, metavar="SEED", help="the seed of that search (default: 0)")
    add("--layout-gguf", metavar="MODEL", help="also check one tensor of each format and shape in this GGUF model")
    add("--layout-gguf-all", action="store_true", help="with --layout-gguf: every tensor")


def pytest_configure(config: pytest.Config) -> None:
    asked = any(
        value is not None and value is not False for key, value in vars(config.option).items() if key in _OPTIONS
    )
    here = config.invocation_params.dir
    if not asked and not any(CONFIG_NAME in argument or PYPROJECT in argument for argument in config.args):
        return
    arguments = [Path(os.path.normpath(here / argument.partition("::")[0])) for argument in config.args]
    try:
        named = list(dict.fromkeys(filter(is_config, arguments)))
        if len(named) > 1:
            raise ConfigError(f"one run takes one config file, not {' and '.join(map(str, named))}")
        if config.option.help or not (asked or named):
            return
        path = named[0] if named else find_config([here, *arguments])
        from .collection import Conformance

        config.pluginmanager.register(Conformance(config, path), "layout-conformance-run")
    except ConfigError as error:
        raise pytest.UsageError(str(error)) from None
    # An argument that names the file or a folder above it already collects it. Twice would run the cases twice.
    if not any(path.is_relative_to(argument) for argument in arguments):
        config.args.append(str(path))


_OPTIONS = {
    f"layout_{name}"
    for name in ("conformance", "level", "report", "repro", "bundle", "fuzz", "fuzz_seed", "gguf", "gguf_all")
}
