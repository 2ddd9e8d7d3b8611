"""Folders as real quantizers save them, and the kit's reading of configs against the loaders' own. See .ci/torch."""

import runpy
import shutil
from pathlib import Path

import pytest

from layout_conformance.models.metadata import settings
from layout_conformance.models.metadata.patterns import Patterns
from whole_models import said

pytestmark = [pytest.mark.slow, pytest.mark.torch]

MODULES = [
    *(f"model.layers.{at}.mlp.{name}" for at in (1, 10) for name in ("gate", "gate_proj", "experts.1.up_proj")),
    "lm_head",
]


@pytest.fixture(scope="module")
def conversions():
    pytest.importorskip("torch", reason="see .ci/torch")
    import loader_conversions

    return loader_conversions


def test_each_quantizers_folder_holds_and_not_under_anothers_config(conversions, tmp_path):
    source = tmp_path / "source"
    conversions.tiny_llama().save_pretrained(source)
    for name, convert in conversions.CONVERSIONS.items():
        convert(source, tmp_path / name)
        assert said("compare", source, tmp_path / name) == (0, ""), name
        assert said("inspect", tmp_path / name) == (0, ""), name
    for name in conversions.CONVERSIONS:
        other = tmp_path / ("fp8-32" if name == "ct-mxfp4" else "ct-mxfp4")
        folder = shutil.copytree(tmp_path / name, tmp_path / f"wrong-{name}")
        shutil.copy(other / "config.json", folder)
        assert said("compare", source, folder)[0] != 0, name


@pytest.mark.parametrize(
    "entry", ["lm_head", "gate", "mlp.gate", "model.layers.1", "model.layers.*.mlp.experts", ".*up_proj"]
)
def test_modules_to_not_convert_is_read_as_transformers_reads_it(conversions, entry):
    from transformers.quantizers.quantizers_utils import should_convert_module

    skipped = [module for module in MODULES if not should_convert_module(module, [entry])]
    assert skipped and [module for module in MODULES if Patterns("words", [entry]).first(module)] == skipped


@pytest.mark.parametrize("entry", ["lm_head", "gate", "re:.*gate", "re:.*gate$", "re:mlp", "model.layers.1.mlp.gate"])
def test_targets_are_read_as_compressed_tensors_reads_them(conversions, entry):
    from compressed_tensors.utils.match import match_name

    for module in MODULES:
        assert bool(Patterns("target", [entry]).first(module)) == match_name(module, entry)


def test_the_defaults_are_those_of_transformers(conversions, tmp_path, monkeypatch):
    stored = settings.DEFAULTS.read_text("utf-8")
    monkeypatch.setattr(settings, "DEFAULTS", tmp_path / "defaults.json")
    runpy.run_path(Path(__file__).parents[1] / "scripts/config_defaults.py", run_name="__main__")
    assert settings.DEFAULTS.read_text("utf-8") == stored
