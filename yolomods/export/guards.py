"""What the tracer assumed about the input's shape. ONNX keeps none of it, so the check must go where it fails."""

from itertools import product

import torch
from torch.export import ExportedProgram

from yolomods.model import Detector

Case = tuple[int, int, int]
"""Batch, height and width."""

BATCHES = (1, 2, 5)
SIDES = (0, 64, 160, 320, 672, 1312)
MOST_CASES = 4


def turning_points(program: ExportedProgram, model: Detector, batch: int | None, side: int | None) -> list[Case]:
    """The smallest inputs that break each assumption, such as that a map is wider than it is high."""
    nodes = program.graph.nodes
    claims = (each.args[0].meta["val"] for each in nodes if each.target is torch.ops.aten._assert_scalar.default)
    holding = {each.node.expr for each in claims if isinstance(each, torch.SymBool)}
    for size, limits in program.range_constraints.items():
        # The tracer itself starts each from 2.
        holding |= {size <= limits.upper} if limits.upper.is_Integer else set()
        holding |= {size >= limits.lower} if size.is_Symbol and limits.lower > 2 else set()
    images = next(each for each in nodes if each.name in program.graph_signature.user_inputs).meta["val"]
    # A side is its stride times a symbol.
    symbols = [each.node.expr.free_symbols if isinstance(each, torch.SymInt) else () for each in images.shape]
    sides = [side] if side else sorted({model.least_side(each) for each in SIDES})
    cases = []
    for case in sorted(
        product([batch] if batch else BATCHES, sides, sides), key=lambda each: each[0] * each[1] * each[2]
    ):
        values = (case[0], 3, case[1] // model.stride, case[2] // model.stride)
        known = {symbol: value for own, value in zip(symbols, values, strict=True) for symbol in own}
        if broken := {each for each in holding if each.subs(known) == False}:  # noqa: E712
            cases.append(case)
            holding -= broken
    return cases[:MOST_CASES]
