"""`python -m layout_conformance`, for where the command is not on the PATH."""

from .cli import main

main(prog_name="layout-conformance")
