"""Find the config file and read its table."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ..errors import ConfigError

CONFIG_NAME = "layout-conformance.toml"
PYPROJECT = "pyproject.toml"
TOOL_KEY = "layout-conformance"
MAX_CONFIG_BYTES = 1 << 20


def read_table(path: Path) -> Any:
    """The kit's keys in a config file. None for a pyproject.toml that has none."""
    import tomllib

    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ConfigError(f"{path}: a config file may be at most {MAX_CONFIG_BYTES:,} bytes")
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"{path}: cannot read it: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: not UTF-8 text, which TOML requires; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        escapes = "hex value" in str(error) or "\\" in str(error)
        hint = "; put a path with backslashes in 'single quotes'" if escapes else ""
        raise ConfigError(f"{path}: not valid TOML: {error}{hint}") from None
    return document.get("tool", {}).get(TOOL_KEY) if path.name == PYPROJECT else document


def is_config(path: Path) -> bool:
    if path.name == PYPROJECT:
        return path.is_file() and read_table(path) is not None
    return path.name == CONFIG_NAME and path.is_file()


def nearest_config(starts: Iterable[Path]) -> Path | None:
    """The nearest config file at or above the first of `starts` that has one."""
    folders = (folder for start in starts for folder in (start, *start.parents))
    return next(filter(is_config, (folder / name for folder in folders for name in (CONFIG_NAME, PYPROJECT))), None)


def find_config(starts: Sequence[Path]) -> Path:
    if path := nearest_config(starts):
        return path
    misnamed = next(starts[0].glob("*layout*conformance*.toml*"), None)
    advice = f"rename {misnamed.name}" if misnamed else "`layout-conformance init` writes one to start from"
    raise ConfigError(
        f"no {CONFIG_NAME}, and no [tool.{TOOL_KEY}] in a {PYPROJECT}, in {starts[0]} or above it; {advice}"
    )
