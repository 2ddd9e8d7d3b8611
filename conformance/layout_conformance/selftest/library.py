"""Every specimen of the self-test, and which of them a format is tried with."""

from collections import defaultdict
from collections.abc import Collection

from . import (
    activation_faults,
    block_faults,
    edge_faults,
    honest,
    loader_faults,
    loop_faults,
    memory_faults,
    model_faults,
    operand_faults,
    order_faults,
    part_faults,
    quantizer_faults,
    routing_faults,
    state_faults,
    tensor_honest,
    tensor_order_faults,
    tensor_scale_faults,
    zero_point_faults,
)
from .run import SpecimenResult, examine
from .specimen import HONEST, Specimen
from .tensor_parts import TENSOR_FORMATS


def library() -> list[Specimen]:
    modules = (
        order_faults,
        block_faults,
        loop_faults,
        activation_faults,
        operand_faults,
        state_faults,
        memory_faults,
        loader_faults,
        quantizer_faults,
        honest,
        zero_point_faults,
        tensor_order_faults,
        tensor_scale_faults,
        edge_faults,
        tensor_honest,
        routing_faults,
        part_faults,
        model_faults,
    )
    return [*honest.undeclared(), *(specimen for module in modules for specimen in module.specimens())]


def examine_format(format: str, faults: Collection[str], every_case: bool, every_role: bool) -> list[SpecimenResult]:
    variants = defaultdict(list)
    for specimen in library():
        if specimen.fault in faults and format in specimen.formats:
            variants[specimen.fault, specimen.variant].append(specimen)
    results = []
    for (fault, _), roles in variants.items():
        # A fault that is the same in several roles takes them in turn, format by format. Those of several
        # tensors have too few formats for that.
        turn = list(roles[0].formats).index(format) % len(roles)
        chosen = roles if every_role or fault == HONEST or format in TENSOR_FORMATS else [roles[turn]]
        results += [examine(specimen, format, every_case) for specimen in chosen]
    return results
