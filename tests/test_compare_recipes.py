"""Recipes: what `compare` says without one, writing one, and reading a user's."""

import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from compare_models import (
    CONFIG,
    findings,
    gaussian,
    gguf_tensors,
    permuted,
    report_of,
    run,
    source_tensors,
    write_folder,
    write_gguf,
)
from contract_fixtures import load_contract
from contract_fixtures.spec.schema import check_schema
from layout_conformance.models.checkpoints.choosing import open_named
from layout_conformance.models.compare.model import model_of
from layout_conformance.models.compare.recipe import BUILT_IN, Recipes
from layout_conformance.models.compare.steps import KINDS, applied, step, undoing
from layout_conformance.models.compare.views import ShapeError

ROOT = Path(__file__).parents[1]
NOVEL = CONFIG | {"model_type": "novel"}
UP = "blk.1.ffn_up.weight"


def novel_model():
    """Returns a source and its conversion. The converter renames, permutes, cuts, turns, stacks, shuffles and adds."""
    source = source_tensors()
    converted = gguf_tensors(source)
    for layer in (0, 1):
        theirs = f"model.layers.{layer}"
        ours = f"blk.{layer}"
        converted[f"{ours}.attn_norm.weight"] += 1
        decays = source[f"{theirs}.mixer.A_log"] = gaussian((32,), [layer, 1])
        converted[f"{ours}.decay"] = -np.exp(decays)
        fused = source[f"{theirs}.moe.both"] = gaussian((3, 64, 192), [layer, 2])
        converted[f"{ours}.first.weight"] = fused[:, :, :96].swapaxes(1, 2).copy()
        converted[f"{ours}.second.weight"] = fused[:, :, 96:].swapaxes(1, 2).copy()
        converted[f"{ours}.router.weight"] = source[f"{theirs}.moe.chooser.weight"] = gaussian((32, 64), [layer, 3])
    return source, {name: values.copy() for name, values in converted.items()}


def with_shuffles(source, converted):
    """Adds changes that no step can spell."""
    order = np.random.default_rng(0).permutation(128)
    rows = source["model.layers.1.mixer.rows.weight"] = gaussian((128, 128), 5)
    columns = source["model.layers.1.mixer.columns.weight"] = gaussian((64, 128), 6)
    bias = source["model.layers.1.mixer.offsets"] = gaussian((128,), 7)
    converted["blk.1.joined.weight"] = np.vstack([rows[order], columns])
    converted["blk.1.ffn_down.weight"] = converted["blk.1.ffn_down.weight"][
        :, np.random.default_rng(1).permutation(512)
    ]
    converted["blk.1.some"] = bias[order[:50]]
    converted["blk.1.others"] = bias[order[50:]]
    return source, converted


@pytest.fixture
def paths(tmp_path):
    def write(source, converted, format="Q4_0"):
        folder = write_folder(tmp_path / "source", source, NOVEL)
        return folder, write_gguf(tmp_path / "model.gguf", converted, format, "novel")

    return write


def test_without_a_recipe_nothing_holds_though_nothing_changed(paths):
    source = source_tensors()
    unchanged = paths(source, gguf_tensors(source, permutes=False))
    result = run(*unchanged)
    assert result.exit_code == 2
    assert result.stdout.index("--write-recipe FILE") < result.stdout.index("--recipe FILE")
    assert set(findings(*unchanged).values()) == {"unjudged same"}
    assert report_of(*unchanged, "--expect", "output.weight=ignored")["outcome"] == "incomplete"
    assert findings(*unchanged, "--expect", "*=same") == {}


def test_expect_says_what_is_meant(paths):
    source = source_tensors()
    both = paths(source, gguf_tensors(source))
    expect = ["--expect", "*.attn_q.weight=permuted"]
    assert set(findings(*both, *expect).values()) == {"unjudged permuted"}
    assert findings(*both, *expect, "--expect", "*.k_proj.weight=permuted:2") == {}
    assert set(findings(*both, *expect, "--expect", "*.attn_k.weight=permuted:4").values()) == {"fault permuted"}


@pytest.mark.parametrize("format", ["BF16", "Q4_0"])
def test_changes_that_lose_nothing_are_no_violation(paths, format):
    found = findings(*paths(*with_shuffles(*novel_model()), format))
    assert {finding.split()[0] for finding in found.values()} == {"unjudged"}


def exchange(tensors, first, second):
    tensors[first], tensors[second] = tensors[second], tensors[first]


def overwrite(name, where, new):
    def change(tensors):
        tensors[name][where] = new(tensors[name][where])

    return change


def noise(values):
    return np.random.default_rng(9).normal(values.mean(), values.std(), values.shape)


DAMAGE = {
    "zeros": overwrite("blk.1.first.weight", ..., np.zeros_like),
    "an expert of noise": overwrite("blk.1.second.weight", 2, noise),
    "an expert twice": lambda tensors: np.copyto(tensors["blk.0.first.weight"][1], tensors["blk.0.first.weight"][0]),
    "a block of a piece": overwrite("blk.1.second.weight", np.s_[1, 7, 32:], noise),
    "a row of a shuffled tensor": overwrite("blk.1.joined.weight", 7, noise),
    "the columns of a shuffled tensor": overwrite("blk.1.ffn_down.weight", np.s_[:, 256:], noise),
    "a vector of noise": overwrite("blk.0.decay", ..., noise),
    "one number of a shuffled vector": overwrite("blk.1.some", 3, lambda value: value + 0.001),
    "a NaN": overwrite("blk.1.others", 3, lambda _: np.nan),
    "a piece dropped": lambda tensors: tensors.pop("blk.0.second.weight"),
    "a piece dropped in every layer": lambda tensors: [tensors.pop(f"blk.{at}.second.weight") for at in (0, 1)],
    "a vector dropped": lambda tensors: tensors.pop("blk.1.some"),
    "a layer dropped": lambda tensors: [tensors.pop(name) for name in list(tensors) if name.startswith("blk.1.")],
    "two projections exchanged": lambda tensors: exchange(tensors, UP, "blk.1.ffn_gate.weight"),
    "routers exchanged between layers": lambda tensors: exchange(tensors, "blk.0.router.weight", "blk.1.router.weight"),
    "vectors exchanged between layers": lambda tensors: exchange(tensors, "blk.0.decay", "blk.1.decay"),
}


@pytest.mark.parametrize("format", ["BF16", "Q4_0"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_a_violation_in_any_architecture(paths, damage, format):
    source, converted = with_shuffles(*novel_model())
    DAMAGE[damage](converted)
    assert report_of(*paths(source, converted, format))["outcome"] == "violation"


def test_a_recipe_that_was_written_holds_its_model_and_no_other(paths, tmp_path):
    source, converted = novel_model()
    recipe = tmp_path / "new/novel.toml"
    assert run(*paths(source, converted), "--write-recipe", recipe).exit_code == 2
    report = report_of(*paths(source, converted, "Q8_0"), "--recipe", recipe)
    assert (report["outcome"], report["recipes"]) == ("holds", ["gguf.novel-novel"])
    converted["blk.0.attn_norm.weight"] -= 1
    exchange(converted, "blk.1.first.weight", "blk.1.second.weight")
    found = findings(*paths(source, converted), "--recipe", recipe)
    assert found.pop("blk.0.attn_norm.weight") == "fault same"
    assert list(found.values()) == ["fault other-tensor"] * 6


def test_a_written_recipe_excuses_nothing_that_it_could_not_explain(paths, tmp_path):
    both = paths(*with_shuffles(*novel_model()))
    run(*both, "--write-recipe", tmp_path / "novel.toml")
    text = (tmp_path / "novel.toml").read_text()
    assert '# No rule was found for "blk.*.joined.weight"' in text
    assert report_of(*both, "--recipe", tmp_path / "novel.toml")["outcome"] == "violation"
    assert "is taken" in run(*both, "--write-recipe", tmp_path / "novel.toml").output
    assert (tmp_path / "novel.toml").read_text() == text


def test_the_manuals_recipe(paths, tmp_path):
    text = re.search(r"```toml\n(.*?)```", (ROOT / "docs/how-to/new-architectures.md").read_text("utf-8"), re.DOTALL)[1]
    source = source_tensors()
    converted = gguf_tensors(source)
    for name in [name for name in converted if "norm" in name]:
        converted[name] += 1
    for layer in (0, 1):
        halves = [source.pop(f"model.layers.{layer}.mlp.{role}_proj.weight") for role in ("gate", "up")]
        source[f"model.layers.{layer}.mlp.w12.weight"] = np.vstack(halves)
    source["model.value_head.weight"] = gaussian((2, 256), 1)
    for encoding in ("utf-8", "utf-8-sig"):
        (tmp_path / "recipe.toml").write_text(text, encoding, newline="\r\n")
        assert findings(*paths(source, converted), "--recipe", tmp_path / "recipe.toml") == {}


def mlx_findings(folder, config, source, converted):
    write_folder(folder / "source", source, CONFIG | config)
    write_folder(folder / "mlx", converted, CONFIG | config)
    save_file(converted, folder / "mlx/model.safetensors", {"format": "mlx"})
    return findings(folder / "source", folder / "mlx")


def test_falcon_h1s_multipliers_must_reach_its_keys_and_values_in_mlx(tmp_path):
    config = {"model_type": "falcon_h1", "attention_in_multiplier": 2, "key_multiplier": 0.25}
    q, k, v = (f"model.layers.0.self_attn.{kind}_proj.weight" for kind in "qkv")
    source = {name: source_tensors()[name] for name in (q, k, v)}
    right = {q: 2 * source[q], k: source[k] / 2, v: 2 * source[v]}
    assert mlx_findings(tmp_path, config, source, right) == {}
    assert set(mlx_findings(tmp_path, config, source, right | {k: 2 * source[k], v: source[v]})) == {k, v}


@pytest.mark.parametrize(("size", "found"), [(0, []), (0.02, ["fault missing"])])
def test_a_routers_correction_may_be_dropped_only_if_it_is_zeros(tmp_path, size, found):
    bias = {"model.layers.1.mlp.moe_statics.e_score_correction_bias": np.full((1, 8), size, np.float32)}
    wrong = mlx_findings(tmp_path, {"model_type": "ernie4_5_moe"}, source_tensors() | bias, source_tensors())
    assert [words for words in wrong.values() if not words.startswith("note")] == found


BAD = {
    "[gguf.novel": "not valid TOML",
    "": "must not be empty",
    "[guff.novel]": "did you mean 'gguf'",
    "[gguf.novel]\ntensor = []": "did you mean 'tensors'",
    "[gguf.novel]\nlike = 'lama'": "did you mean 'llama'",
    "[gguf.novel]\nlike = 'other'\n[gguf.other]\nlike = 'novel'": "like each other",
    "[gguf.novel]\ntensors = [{ name = 'a', steps = 'twisted' }]": "'twisted' is no relation",
    "[gguf.novel]\ntensors = [{ name = 'a', steps = 'scaled:exit(1)' }]": "is no number",
    "[gguf.novel]\ntensors = [{ name = 'a.*', from = 'b' }]": "the same number of `*`",
    "[gguf.novel]\ntensors = [{ name = 'a', from = 'b', numbers = 'c' }]": "needs a `*`",
    "[gguf.other]": "architecture = 'novel'",
}


@pytest.mark.parametrize("text", BAD)
def test_a_bad_recipe_is_refused_by_its_cause(paths, tmp_path, text):
    (tmp_path / "recipe.toml").write_text(text)
    result = run(*paths(*novel_model()), "--recipe", tmp_path / "recipe.toml")
    assert result.exit_code == 2 and result.output.startswith("Error: ")
    assert "recipe.toml" in result.output and BAD[text] in result.output


@pytest.mark.parametrize(("steps", "words"), [("permuted:head_cont", "`head_cont`"), ("cut:5:0:1", "does not fit")])
def test_a_rule_that_does_not_fit_is_not_judged(paths, tmp_path, steps, words):
    (tmp_path / "recipe.toml").write_text(
        f"[gguf.novel]\nlike = 'rotary'\ntensors = [{{ name = '{UP}', steps = '{steps}' }}]"
    )
    source = source_tensors()
    result = run(*paths(source, gguf_tensors(source)), "--recipe", tmp_path / "recipe.toml")
    assert result.exit_code == 2 and words in result.stdout


def test_a_model_goes_back_through_its_recipe(paths, tmp_path):
    source, converted = novel_model()
    folder, model = paths(source, converted, "F32")
    run(folder, model, "--write-recipe", tmp_path / "novel.toml")
    assert findings(model, folder, "--recipe", tmp_path / "novel.toml") == {}
    name = "model.layers.0.self_attn.q_proj.weight"
    write_folder(folder, source | {name: permuted(source[name], 8)}, NOVEL)
    assert findings(model, folder, "--recipe", tmp_path / "novel.toml") == {name: "fault same"}


def built_in_types(target):
    document = tomllib.loads((BUILT_IN / f"{target}.toml").read_text("utf-8"))
    check_schema(document, "recipe", target)
    recipes = [Recipes().named(target, name) for name in document[target]]
    return {name for recipe in recipes if not recipe.only for name in recipe.model_types}


def test_the_manual_lists_the_recipes_and_the_steps():
    page = (ROOT / "docs/reference/recipes.md").read_text("utf-8")
    both, gguf_only = (set(re.findall("`(.*?)`", line)) for line in re.findall(r"^\| GGUF.*", page, re.MULTILINE))
    assert (both, both | gguf_only) == (built_in_types("mlx"), built_in_types("gguf"))
    assert built_in_types("transformers") <= both | gguf_only
    assert [name for name, kind in KINDS.items() if f"`{name}{kind.usage}`" not in page] == []


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    values = np.arange(6 * 8 * 48, dtype=np.float32).reshape(6, 8, 48)
    path = tmp_path_factory.mktemp("counting") / "model.safetensors"
    save_file({"w": values}, path)
    return values, model_of(path, open_named(path, load_contract()), load_contract()).parts[0]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.data())
def test_steps_move_values_as_numpy_does(counting, data):
    values, part = counting
    for _ in range(4):
        axis, other = (data.draw(st.integers(0, values.ndim - 1)) for _ in range(2))
        size = values.shape[axis]
        count = data.draw(st.sampled_from([count for count in range(1, size + 1) if size % count == 0]))
        halves = 2 if size // count % 2 == 0 else 1
        split = values.reshape(*values.shape[:axis], count, halves, -1, *values.shape[axis + 1 :])
        choices = {
            step("swapped", axis, other): values.swapaxes(axis, other),
            step("cut", axis, count - 1, size, 2): values.take(range(count - 1, size, 2), axis),
            step("split", axis, count): values.reshape(*values.shape[:axis], count, -1, *values.shape[axis + 1 :]),
            step("regrouped", axis, count, halves): split.swapaxes(axis, axis + 1).reshape(values.shape),
            step("reshaped", count, -1): values.reshape(count, -1),
        }
        chosen = data.draw(st.sampled_from(list(choices)))
        try:
            moved = applied(part, [chosen])
        except ShapeError:  # not every axis that was reordered can be cut again
            continue
        assert np.array_equal(moved.take(np.arange(moved.shape[0])).reshape(-1), choices[chosen].reshape(-1))
        if chosen.kind != "cut":
            back = applied(moved, undoing((chosen,), part))
            assert np.array_equal(back.take(np.arange(back.shape[0])).reshape(-1), values.reshape(-1))
        part = moved
        values = choices[chosen]
