"""Every check of the diagnosis, in the order in which they are tried. The first that finds a fault names it.

A check that predicts every value comes before one that only fits a pattern, and a cause that would make a later
measurement mislead comes before that measurement. The last of each group always has an answer.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from ..running.trial.case import Diagnosis
from ..subjects.base import Refused
from .bits import block_order, borrowing, codes, nans, samples, scales, variations, wiring
from .engines import changes, naming
from .engines.isolating import EngineFailure, engine
from .files import loading
from .kernels import activations, batches, extras, history, products, rounding, routing, sums, x_rounding, x_scales
from .matrix import factors, gaps, places, unexplained, whole_rows
from .observe import failure as on
from .observe.failure import Failure
from .parts import fusions, pieces, shards
from .tensors import dialects, group_fit, operands
from .writers import blocks, code_choice, tensors, values

Seen = TypeVar("Seen")

# The most elements of a weight that a costly check is tried on.
_SMALL = 1 << 16
_MEDIUM = 1 << 19
_LARGE = 1 << 21


class Check(Generic[Seen]):
    """`find` is tried on each thing that its precondition gives. One with no `faults` refers to the other checks."""

    def __init__(
        self,
        find: Callable[[Seen], Diagnosis | None],
        precondition: Callable[[Any], Iterable[Seen]],
        faults: str = "",
        most_elements: float = math.inf,
    ) -> None:
        self.find = find
        self.precondition = precondition
        self.faults = faults.split()
        self.most_elements = most_elements
        self.name = f"{find.__module__.rpartition('diagnosis.')[2]}.{find.__name__}/{precondition.__name__}"

    def run(self, failure: Failure | EngineFailure) -> Diagnosis | None:
        meter = failure.bench.meter
        use = meter.uses[self.name]
        calls_before = meter.calls
        found = None
        with suppress(Refused):  # a subject need not take the inputs that a check makes up
            for seen in self.precondition(failure):
                use.tried += 1
                if found := self.find(seen):
                    use.names[found.fault] += 1
                    break
        use.calls += meter.calls - calls_before
        return found


_CUT_OR_JOINED = "wrong-layout flat-buffer mismatched-tensors"
_OF_A_DIALECT = "wrong-layout zero-point group-index global-scale codebook"
_OF_MISAPPLIED_SCALES = "scale-sign global-scale group-index wrong-scale wrong-float-codec constant-factor"
_OF_OTHER_SCALES = "scale-order global-scale wrong-scale"
_OF_OFFSETS = "zero-point zero-order wrong-offset"
_OF_BITS = "scale-sign high-bits sub-scales wrong-offset ignored-bits code-order miswired-bits"

ENGINE_CHECKS: tuple[Check[Any], ...] = (
    Check(naming.in_each_part(changes.settings), engine, "ignored-setting"),
    Check(naming.in_each_part(changes.missing), engine, "missing-tensor"),
    Check(naming.in_each_part(changes.norm_offsets), engine, "norm-offset"),
    Check(naming.in_each_part(changes.rope_orders), engine, "rope-order"),
    Check(naming.in_each_part(changes.exchanges), engine, "part-order"),
    Check(naming.in_each_part(changes.missing_scales), engine, "missing-scale shared-scale"),
    Check(naming.in_each_part(changes.shared_scales), engine, "shared-scale"),
    Check(naming.in_each_part(changes.layouts), engine, "wrong-layout permuted-twice orientation"),
    Check(naming.in_each_part(changes.other_tensors), engine, "wrong-tensor wrong-expert"),
    Check(naming.in_each_part(changes.factors), engine, "constant-factor"),
    Check(naming.rounding, engine, "undeclared-rounding"),
    Check(naming.in_the_whole(changes.other_tensors), engine, "wrong-tensor wrong-expert"),
    Check(naming.what_is_left, engine, "missing-tensor not-finite unknown"),
)

WEIGHT_CHECKS: tuple[Check[Any], ...] = (
    # Answers of the wrong size.
    Check(block_order.wrong_length, block_order.short_bytes, "dropped-blocks unwritten-rows unknown"),
    Check(pieces.misshapen, pieces.no_part, "mismatched-tensors wrong-part wrong-tensors"),
    Check(blocks.other_size, blocks.no_weight, "wrong-format wrong-float-codec wrong-tensors unknown"),
    Check(nans.changed_nans, nans.moved_bytes, "changed-bytes"),
    # The examiner takes the bias away from any failure that does not need it.
    Check(extras.wrong_bias, extras.with_bias, "wrong-bias"),
    # Shards and fusions.
    Check(shards.inexact_part, shards.shards, "no-refusal"),
    Check(shards.known_cut, shards.shards, f"wrong-part {_CUT_OR_JOINED}"),
    Check(fusions.known_join, fusions.fusions, f"part-order {_CUT_OR_JOINED}"),
    Check(fusions.inexact_fusion, fusions.fusions, "ragged-edge group-index global-scale clipping"),
    Check(pieces.traced, pieces.parts, "unwritten-rows wrong-part mismatched-tensors unknown"),
    # Lookups and routed experts.
    Check(routing.other_rows, routing.lookup, "misplaced-rows"),
    Check(routing.wrong_in_order, routing.lookup),
    Check(routing.wrong_ids, routing.lookup, "unwritten-rows unknown"),
    Check(routing.wrong_alone, routing.experts),
    Check(routing.missed_or_repeated, routing.experts, "missed-experts accumulates"),
    Check(routing.other_product, routing.experts, "wrong-expert batch-rows"),
    Check(x_scales.routed_scales, routing.experts, "activation-scale"),
    Check(routing.later_experts, routing.experts, "later-experts unknown"),
    # Loaders.
    Check(loading.neighbour, loading.loader, "wrong-tensor"),
    Check(loading.other_axes, loading.loader, "orientation expert-stride"),
    Check(loading.other_place, loading.loader, "file-offset expert-stride"),
    Check(loading.other_type, loading.loader, "wrong-format"),
    Check(loading.as_decoder, loading.loader),
    # All the rest is about one matrix. First, whatever makes the same inputs give another answer.
    Check(whole_rows.lost_or_misplaced, whole_rows.many_rows, "unwritten-rows misplaced-rows"),
    Check(history.repeated_answer, history.in_series, "stale-weight"),
    Check(history.stale_weight, history.first_answer, "stale-weight"),
    Check(history.accumulates, history.may_remember, "accumulates"),
    Check(history.leftovers, history.may_remember, "unwritten-rows unwritten-memory"),
    Check(history.stale_activations, history.may_remember, "stale-activations"),
    Check(history.changed_by_use, history.may_remember, "changed-by-use stale-activations"),
    Check(history.second_use, history.in_series, "changed-by-use"),
    Check(history.reused_address, history.in_series, "stale-weight unknown"),
    Check(history.right_on_second_try, on.reader, "unknown"),
    Check(history.right_among_zeros, on.reader, "reads-past-end"),
    # What would make the matrix that is read back mislead.
    Check(rounding.of_results, on.kernel, "undeclared-rounding"),
    Check(x_rounding.known_rounding, x_rounding.slightly_wrong_kernel, "undeclared-rounding"),
    Check(x_rounding.fixed_scale, x_rounding.slightly_wrong_kernel, "undeclared-rounding"),
    Check(extras.wrong_input_scale, extras.with_input_scale, "input-scale"),
    Check(x_scales.factor_for_each_token, x_scales.in_format, "activation-scale"),
    Check(x_scales.misapplied_scales, x_scales.in_format, "activation-scale input-scale"),
    Check(x_scales.signed_peak, x_scales.in_format, "activation-scale"),
    Check(x_scales.padding_of_scales, x_scales.right_when_even, "activation-scale"),
    Check(x_scales.misplaced_scales, x_scales.right_when_even, "activation-scale"),
    Check(x_scales.limit_on_scale, x_scales.in_format, "activation-range"),
    Check(x_scales.wrong_rounding, x_scales.right_when_even, "activation-rounding"),
    Check(x_scales.scale_mantissas, x_scales.right_when_even, "activation-scale"),
    Check(sums.nan_from_zeros, on.kernel, "nan-from-zeros"),
    Check(sums.float_overflow, on.steady_reader, "overflow"),
    Check(products.added_constant, on.kernel, "not-linear"),
    Check(products.applied_function, on.kernel, "not-linear overflow"),
    Check(values.wrong_sums, on.written, "block-sums"),
    Check(values.reserved_code, on.written, "reserved-code"),
    Check(operands.only_at_edges, on.writer, "ragged-edge"),
    # Small errors. Losing subnormal scales has its own name, even if it comes from a rounding.
    Check(factors.subnormal_scale, on.wrong_matrix, "subnormal-scale"),
    Check(rounding.of_weights, on.misreader, "undeclared-rounding"),
    Check(rounding.of_some_step_in_reading, on.wrong_for_any_weight, "undeclared-rounding"),
    # Gaps, which nothing else resembles.
    Check(gaps.no_output_for_any_weight, on.blank_matrix, "unwritten-rows dropped-blocks batch-rows unknown"),
    Check(gaps.unwritten_rows, on.wrong_for_any_weight, "unwritten-rows"),
    Check(gaps.dropped_blocks, on.wrong_for_any_weight, "dropped-blocks"),
    # Right numbers under another convention.
    Check(tensors.misread_source, on.written, _OF_A_DIALECT, _MEDIUM),
    Check(tensors.other_dialect, tensors.written_tensors, _OF_A_DIALECT, _MEDIUM),
    Check(blocks.other_format, blocks.written_blocks, "wrong-format wrong-float-codec", _MEDIUM),
    Check(blocks.other_layout, blocks.written_blocks, "wrong-layout", _SMALL),
    Check(block_order.wrong_layout, on.read_blocks, "wrong-layout"),
    Check(block_order.misapplied_move, on.read_blocks, "permuted-twice swapped-grid", _LARGE),
    Check(dialects.other_dialect, operands.at_whole_shape, _OF_A_DIALECT, _MEDIUM),
    Check(places.swapped_axes, on.wrong_matrix, "swapped-grid", _LARGE),
    Check(tensors.other_order, tensors.written_tensors, "code-order zero-order scale-order", _MEDIUM),
    Check(blocks.field_order, blocks.written_blocks, "field-offset", _SMALL),
    Check(blocks.bf16_scales, blocks.written_blocks, "wrong-float-codec", _MEDIUM),
    Check(variations.float_codec, on.read_blocks, "wrong-float-codec wrong-scale miswired-bits", _MEDIUM),
    Check(variations.float_codec, samples.sampled_blocks, "wrong-float-codec wrong-scale miswired-bits"),
    Check(variations.other_format, on.read_blocks, "wrong-format", _SMALL),
    Check(group_fit.misapplied_scales, tensors.written_groups, _OF_MISAPPLIED_SCALES, _LARGE),
    Check(group_fit.misapplied_scales, operands.read_groups, _OF_MISAPPLIED_SCALES, _LARGE),
    Check(factors.constant_factor, on.wrong_for_any_weight, "constant-factor", _MEDIUM),
    Check(variations.field_offset, on.read_blocks, "field-offset", _MEDIUM),
    Check(variations.field_offset, samples.sampled_blocks, "field-offset"),
    # Right values from the wrong place.
    Check(places.row_sources, on.wrong_matrix, "misplaced-rows"),
    Check(places.column_counts, on.wrong_matrix, "double-counted"),
    Check(operands.ragged_edge, operands.at_whole_shape, "ragged-edge", _MEDIUM),
    Check(places.block_sources, on.wrong_matrix, "misplaced-blocks", _MEDIUM),
    Check(variations.block_stride, on.read_blocks, "misplaced-blocks", _SMALL),
    Check(places.distant_columns, on.wrong_matrix, "misplaced-blocks", _MEDIUM),
    Check(factors.negated_elements, on.wrong_matrix, "miswired-bits", _MEDIUM),
    # What a writer stored, and the codes that it chose.
    Check(values.other_signs, on.written, "scale-sign wrong-offset", _MEDIUM),
    Check(values.code_places, on.written, "code-order", _MEDIUM),
    Check(blocks.high_bits, blocks.written_blocks, "high-bits", _MEDIUM),
    Check(blocks.sub_scales, blocks.written_blocks, "sub-scales", _MEDIUM),
    Check(tensors.wrong_where_reserved, tensors.written_tensors, "zero-point reserved-code"),
    Check(values.not_finite, on.written, "nan-from-zeros overflow not-finite"),
    Check(values.lost_small_values, on.written, "subnormal-scale"),
    Check(code_choice.unfit_scale, code_choice.chosen_codes, "quantizer-scale"),
    Check(code_choice.rounding, code_choice.chosen_codes, "quantizer-rounding"),
    Check(group_fit.wrong_scales, tensors.written_groups, _OF_OTHER_SCALES, _LARGE),
    Check(group_fit.wrong_offsets, tensors.written_groups, _OF_OFFSETS, _LARGE),
    Check(code_choice.shifted_codes, code_choice.chosen_codes, "quantizer-rounding wrong-offset"),
    Check(code_choice.neighbours, code_choice.chosen_codes, "quantizer-rounding"),
    Check(code_choice.clipping, code_choice.chosen_codes, "clipping"),
    Check(code_choice.another_scale, code_choice.chosen_codes, "quantizer-scale"),
    Check(code_choice.other_codes, code_choice.chosen_codes, "codebook code-values clipping"),
    Check(values.only_where_reserved, on.written, "reserved-code"),
    # Which operand of several tensors is misread.
    Check(group_fit.wrong_scales, operands.read_groups, _OF_OTHER_SCALES, _LARGE),
    Check(group_fit.wrong_offsets, operands.read_groups, _OF_OFFSETS, _LARGE),
    Check(operands.code_values, operands.at_whole_shape, "codebook code-values", _LARGE),
    Check(operands.code_places, operands.at_whole_shape, "code-order miswired-bits", _LARGE),
    Check(operands.group_sources, operands.at_whole_shape, "group-index", _LARGE),
    Check(operands.cured_by_plain_operand, operands.at_whole_shape, "zero-point wrong-scale", _LARGE),
    # Faults among blocks, and then which bits of one block are misread.
    Check(
        borrowing.borrowed_part,
        on.read_blocks,
        "wrong-scale wrong-offset sub-scales high-bits misplaced-blocks",
        _MEDIUM,
    ),
    Check(places.column_sources, samples.wrong_among_blocks, "misplaced-blocks", _MEDIUM),
    Check(scales.scale_sign, samples.sampled_blocks, "scale-sign"),
    Check(codes.element_sources, samples.sampled_blocks, "code-order"),
    Check(wiring.wrong_reach, samples.sampled_blocks, _OF_BITS),
    Check(wiring.wrong_high_steps, samples.sampled_blocks, "high-bits"),
    Check(scales.wrong_bias, samples.sampled_blocks, "wrong-offset sub-scales"),
    Check(codes.value_map, samples.sampled_blocks, "codebook code-values"),
    Check(codes.codebook_entries, on.read_blocks, "codebook", _MEDIUM),
    Check(scales.block_factors, samples.sampled_blocks, "wrong-scale"),
    Check(scales.sub_scales, samples.sampled_blocks, "sub-scales"),
    Check(wiring.wrong_steps, samples.sampled_blocks, "miswired-bits wrong-scale"),
    Check(places.carried_rows, on.wrong_matrix, "accumulates"),
    # A kernel that reads each weight right.
    Check(batches.runs_into_next_row, batches.wrong_batch, "ragged-edge double-counted"),
    Check(batches.wrong_places, batches.wrong_batch, "batch-rows"),
    Check(batches.mixed_rows, batches.wrong_batch, "batch-rows"),
    Check(operands.only_at_edges, on.steady_reader, "ragged-edge"),
    Check(sums.offset_sums, on.kernel, "wrong-offset"),
    Check(sums.integer_overflow, on.kernel, "overflow"),
    Check(
        activations.other_activations, activations.of_plain_x, "activation-scale activation-rounding activation-values"
    ),
    Check(rounding.of_some_step, on.steady_reader, "undeclared-rounding"),
    # Plain measurements.
    Check(unexplained.not_finite, on.steady_reader, "not-finite"),
    Check(history.reads_outside, on.reader, "reads-past-end"),
    Check(unexplained.where_it_is_wrong, on.any_failure, "unknown"),
)

CHECKS = (*ENGINE_CHECKS, *WEIGHT_CHECKS)


def first_finding(failure: Failure) -> Diagnosis:
    elements = math.prod(failure.call.weight.shape)
    affordable = [check for check in WEIGHT_CHECKS if elements <= check.most_elements]
    return _first_of(affordable, failure) or _refuses_probes(failure.trial.answer.summary())


def first_finding_in_engine(failure: EngineFailure) -> Diagnosis:
    return _first_of(ENGINE_CHECKS, failure) or _refuses_probes(failure.answer.summary())


def _first_of(checks: Iterable[Check[Any]], failure: Failure | EngineFailure) -> Diagnosis | None:
    for check in checks:
        if found := check.run(failure):
            return found
    return None


def _refuses_probes(summary: str) -> Diagnosis:
    return Diagnosis("unknown", f"is wrong, and refuses further probes: {summary}")
