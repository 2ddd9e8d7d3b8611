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
        config.cache.set(_KEY, {"config": str(path), "node_id": node_id, "options": options})


def config_with_failures(config: pytest.Config) -> Path | None:
    """Under --lf, the config of which pytest still knows failed cases."""
    last = config.cache.get(_KEY, None) if getattr(config.option, "lf", False) else None
    if last and any(name.startswith(f"{last['node_id']}::") for name in config.cache.get("cache/lastfailed", ())):
        return Path(last["config"]) if Path(last["config"]).exists() else None
    return None


def restore_options(config: pytest.Config) -> None:
    """Unless this run gives any of its own."""
    if not any(getattr(config.option, name) for name in CHOOSE_CASES):
        vars(config.option).update(config.cache.get(_KEY, None)["options"])
