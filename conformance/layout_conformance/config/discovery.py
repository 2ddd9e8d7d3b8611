"""Find the config file and read its table."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ..errors import ConfigError

CONFIG_NAME = "layout-conformance.toml"
PYPROJECT = "pyproject.toml"
TOOL_KEY = "layout-conformance"
MAX_CONFIG_BYTES = 1 << 20
_ALIKE = 0.88  # the share of two names that must match for one to be a misspelling of the other


def _read_toml(path: Path) -> dict[str, Any]:
    import tomllib

    try:
        if path.exists() and not path.is_file():
            raise ConfigError(f"{path}: it is not a file")
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ConfigError(f"{path}: a config file may be at most {MAX_CONFIG_BYTES:,} bytes")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"{path}: cannot read it: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: not UTF-8 text, which TOML requires; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        escapes = "hex value" in str(error) or "\\" in str(error)
        hint = "; put a path with backslashes in 'single quotes'" if escapes else ""
        raise ConfigError(f"{path}: not valid TOML: {error}{hint}") from None


def read_table(path: Path) -> Any:
    """The kit's keys in a config file. None for a pyproject.toml that has none."""
    document = _read_toml(path)
    if path.name != PYPROJECT:
        return document
    tools = document["tool"] if isinstance(document.get("tool"), dict) else {}
    misspelt = [f"tool.{key}" for key in _near(TOOL_KEY, tools) if key != TOOL_KEY] + _near(TOOL_KEY, document)
    if misspelt:
        raise ConfigError(f"{path}: [{misspelt[0]}] would be ignored; write [tool.{TOOL_KEY}]")
    return tools.get(TOOL_KEY)


def _near(right: str, names: Iterable[str]) -> list[str]:
    from difflib import SequenceMatcher

    return [name for name in names if SequenceMatcher(None, right, name.lower()[:100]).ratio() >= _ALIKE]


def is_config(path: Path) -> bool:
    if path.name == PYPROJECT:
        return path.is_file() and read_table(path) is not None
    return path.name == CONFIG_NAME and os.path.lexists(path)


def config_in(folder: Path) -> Path | None:
    """Refuses a folder in which a file that was meant as the config would be passed over."""
    found = [path for path in (folder / CONFIG_NAME, folder / PYPROJECT) if is_config(path)]
    if len(found) > 1:
        raise ConfigError(f"{found[0]} and {found[1]} both hold a config; remove one, or name the one to use")
    if found:
        return found[0]
    names = (path.name for path in folder.glob("*.*") if path.name.lower().endswith((".toml", ".toml.txt")))
    if misnamed := _near(CONFIG_NAME, names):
        raise ConfigError(f"{folder / misnamed[0]} would be ignored; rename {misnamed[0]} to {CONFIG_NAME}")
    return None


def nearest_config(starts: Iterable[Path]) -> Path | None:
    """The nearest config file at or above the first of `starts` that has one."""
    folders = (folder for start in starts for folder in (start, *start.parents) if folder.is_dir())
    return next(filter(None, map(config_in, folders)), None)


def find_config(starts: Sequence[Path]) -> Path:
    if path := nearest_config(starts):
        return path
    raise ConfigError(
        f"no {CONFIG_NAME}, and no [tool.{TOOL_KEY}] in a {PYPROJECT}, in {starts[0]} or above it; "
        "`layout-conformance init` writes one to start from"
    )


def config_for(arguments: Sequence[Path], here: Path) -> Path:
    """The one config that a run's files and folders name, or lie under. With none, that of the working folder."""
    found: list[Path | None] = [path for path in arguments if is_config(path)]
    if found:  # which settles it for the tests beside it, but not for a folder with a config of its own
        others = (path for path in arguments if path.is_dir() and all(each and each.parent != path for each in found))
        found += [config_in(folder) for folder in others]
    else:
        found = [nearest_config([path]) for path in arguments]
    configs = list(dict.fromkeys(filter(None, found)))
    if len(configs) > 1:
        raise ConfigError(f"one run takes one config file, not {' and '.join(map(str, configs))}; run each by itself")
    return configs[0] if configs else find_config([here])
