"""`layout-conformance init`."""

import json
import os
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import click
import jinja2

from contract_fixtures import load_contract

from ..config.discovery import CONFIG_NAME, PYPROJECT, is_config
from ..reports.escaping import printable
from . import CouldNotCheck

_TEMPLATES = Path(__file__).parent.parent / "templates" / "init"
_ADAPTER_FOLDER = "layout-adapter"  # so that a project's own Cargo.toml and sources are never in the way


@dataclass(frozen=True)
class _Starter:
    files: tuple[str, ...]  # the first is the one to edit
    formats: tuple[str, ...] = ("Q8_0",)
    build: tuple[str, ...] = ()
    command: tuple[str, ...] = ()

    def target(self, name: str) -> Path:
        return Path(_ADAPTER_FOLDER if self.command else "", name)

    def keys(self, function: str) -> str:
        """The TOML lines that say how to reach a subject."""
        compiled = {"cwd": _ADAPTER_FOLDER, "build": self.build, "command": self.command}
        keys = compiled if self.command else {"python": f"{Path(self.files[0]).stem}:{function}"}
        return "\n".join(f"{key} = {json.dumps(value)}" for key, value in keys.items())


def _c_build() -> tuple[str, ...]:
    """With the first compiler on the PATH. Windows seldom has a `cc`."""
    compiler = next(filter(shutil.which, ("cc", "gcc", "clang", "cl")), "cc")
    sources = ("adapter.c", "protocol.c")
    if compiler == "cl":
        return compiler, "/O2", "/Fe:adapter.exe", *sources
    if sys.platform == "win32":  # whose C library has the mathematics
        return compiler, "-O2", "-o", "adapter.exe", *sources
    return compiler, "-O2", "-o", "adapter", *sources, "-lm"


_STARTERS = {
    "python": _Starter(("layout_adapter.py",), ("Q4_0", "Q8_0", "Q4_K")),
    "c": _Starter(
        ("adapter.c", "protocol.c", "protocol.h"),
        build=_c_build(),
        command=("./adapter",),
    ),
    "java": _Starter(
        ("Adapter.java", "Protocol.java"),
        build=("javac", "-d", "build", "Adapter.java", "Protocol.java"),
        command=("java", "-cp", "build", "Adapter"),
    ),
    "rust": _Starter(
        ("src/main.rs", "src/protocol.rs", "Cargo.toml"),
        build=("cargo", "build", "--release", "--target-dir", "target"),
        command=("target/release/layout-adapter",),
    ),
}


@click.command("init")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default=".")
@click.option(
    "--lang",
    type=click.Choice(list(_STARTERS), case_sensitive=False),
    default="python",
    show_default=True,
    help="The language of the adapter.",
)
@click.option("--model", is_flag=True, help="For a whole engine, in place of a converter and a kernel.")
def command(folder: Path, lang: str, model: bool) -> None:
    """Write a working config and adapter to start from, in FOLDER or here. No file is ever overwritten."""
    starter = _STARTERS[lang]
    own = _TEMPLATES / "model" if model else _TEMPLATES  # the config, and the file to edit
    files = {folder / CONFIG_NAME: _config(starter, own).encode()}
    for name in starter.files:
        templates = own if name == starter.files[0] else _TEMPLATES
        files[folder / starter.target(name)] = (templates / lang / name).read_bytes()
    if is_config(folder / PYPROJECT):
        raise CouldNotCheck(printable(f"{folder / PYPROJECT} already has a config, which a {CONFIG_NAME} would hide"))
    in_the_way = [path for path in files if os.path.lexists(path)]
    in_the_way += {
        parent for path in files for parent in path.parents if os.path.lexists(parent) and not parent.is_dir()
    }
    if in_the_way:
        names = ", ".join(map(str, in_the_way))
        raise CouldNotCheck(printable(f"nothing was written, because init never overwrites and found {names}"))
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(content)
        click.echo(printable(f"wrote {path}"))
    where = "" if folder == Path() else f"cd {shlex.quote(str(folder))} && "
    outcome = "fails until it calls an engine" if model and starter.command else "passes, but checks only the stand-ins"
    declare = "and what the engine rounds" if model else "and layouts, and remove a subject that you lack"
    click.echo(
        printable(
            f"\nNext:\n  1. Run `{where}pytest --layout-conformance`. It {outcome}.\n"
            f"  2. In {folder / starter.target(starter.files[0])}, replace the stand-ins with calls to your code.\n"
            f"  3. In {folder / CONFIG_NAME}, declare your formats {declare}."
        )
    )


def _config(starter: _Starter, templates: Path) -> str:
    major, minor, _ = load_contract().version.split(".")
    source = (templates / f"{CONFIG_NAME}.jinja").read_text(encoding="utf-8")
    return (
        jinja2.Environment(keep_trailing_newline=True)
        .from_string(source)
        .render(
            contract=f">={major}.{minor},<{int(major) + 1}",
            formats=json.dumps(starter.formats),
            packer=starter.keys("pack"),
            kernel=starter.keys("matmul"),
            engine=starter.keys("logits"),
        )
    )
