"""What `pytest --lf` needs to find the cases that failed: their config, and the options that made them."""

from pathlib import Path

import pytest

_PATHS = ("layout_bundle", "layout_gguf")
CHOOSE_CASES = ("layout_level", "layout_fuzz", "layout_fuzz_seed", "layout_gguf_all", *_PATHS)
_KEY = "layout-conformance/last-failed"


def remember(config: pytest.Config, path: Path, node_id: str) -> None:
    """For a run in which cases failed."""
    options = {name: getattr(config.option, name) for name in CHOOSE_CASES}
    options |= {name: str(config.invocation_params.dir / options[name]) for name in _PATHS if options[name]}
    if hasattr(config, "cache"):
        config.cache.set(_KEY, config.cache.get(_KEY, {}) | {str(path): {"node_id": node_id, "options": options}})


def configs_with_failures(config: pytest.Config) -> list[Path]:
    """Under --lf, those of which pytest still knows failed cases."""
    if not getattr(config.option, "lf", False):
        return []
    files = {name.partition("::")[0] for name in config.cache.get("cache/lastfailed", ())}
    runs = config.cache.get(_KEY, {})
    return [Path(path) for path, run in runs.items() if run["node_id"] in files and Path(path).exists()]


def restore_options(config: pytest.Config, path: Path) -> None:
    """Those that this run does not give itself."""
    for name, value in config.cache.get(_KEY, {})[str(path)]["options"].items():
        if getattr(config.option, name) is None or getattr(config.option, name) is False:
            setattr(config.option, name, value)
