"""Say where a result is wrong, when nothing says why."""

import numpy as np

from contract_fixtures.arrays import Array, round_up
from contract_fixtures.formats.anatomy import Part
from contract_fixtures.formats.blocks.format import BlockFormat

from ...running.trial.trial import Trial
from .observation import Observation, Written

_RANGES_SHOWN = 5
_TELLING_ROWS = 512


def listing(chosen: Array) -> str:
    """The true places of a mask, to follow a noun: " 3", or "s 0–2, 7"."""
    places = np.flatnonzero(chosen)
    runs = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
    words = [f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_RANGES_SHOWN] if len(run)]
    more = f", … ({len(places)} in all)" if len(runs) > _RANGES_SHOWN else ""
    return f"{'s' if len(places) > 1 else ''} {', '.join(words)}{more}"


def telling_rows(wrong: Array) -> Array:
    """Rows of a mask to try a guess on: all or, of very many, some from everywhere and as many that are wrong."""
    places = (np.arange(len(wrong)), np.flatnonzero(np.any(wrong, axis=1)))
    # The step is odd, so that it meets every row of a tile.
    return np.union1d(*(each[:: len(each) // _TELLING_ROWS | 1] for each in places))


def of_part(format: BlockFormat, *parts: Part) -> Array:
    """A mask of a block's bits."""
    return np.array([bit.part in parts for bit in format.block_bits], bool)


def _some(noun: str, chosen: Array) -> str:
    return f"every {noun}" if chosen.all() else f"{noun}{listing(chosen)}"


def locate(read: Observation) -> str:
    format = read.format
    out, in_ = read.weight.shape
    wrong = read.wrong
    noun = "column" if format.is_float else read.block_noun
    columns = np.zeros(round_up(in_, read.block_width), bool)
    columns[read.columns] = np.any(wrong, axis=0)
    grid = columns.reshape(-1, read.block_width)
    parts = [_some("row", np.any(wrong, axis=1)), _some(noun, np.any(grid, axis=1))]
    elements = np.any(grid, axis=0)
    if read.is_complete and not elements.all():
        sub_blocks = format.elements // read.terms.run
        if sub_blocks > 1 and isinstance(format, BlockFormat):
            parts.append(_some("sub-block", np.any(elements.reshape(sub_blocks, -1), axis=1)))
        parts.append(f"{_some('element', elements)} of a {noun}")
    sampled = "" if read.is_complete else f" at {len(read.columns)} columns"
    seen = "what it wrote for" if isinstance(read, Written) else "a read-back of"
    return f"in {seen} {format.name} [{out}, {in_}]{sampled}, the errors are in {'; '.join(parts)}"


def locate_trial(trial: Trial) -> str:
    if trial.is_of_bytes:
        return f"the output is wrong in {_some('byte', trial.answer.wrong)}"
    if not trial.answer.wrong.any():  # no one value is at fault
        return trial.answer.summary()
    rows = np.any(trial.answer.wrong, axis=1)
    columns = np.any(trial.answer.wrong, axis=0)
    if trial.call.x is None:
        return f"the result is wrong in {_some('row', rows)} and {_some('column', columns)}"
    return f"the result is wrong for {_some('activation row', rows)}, in {_some('output', columns)}"
