"""The one instruction that differs by CPU: 64 look-ups at once in a table of 16 bytes."""

from typing import Any

from llvmlite import ir

from meanbit.core.kernels._internals import get_or_insert_function

# For each variant, best first: the CPU feature, LLVM's name for the instruction, its lanes.
VARIANTS = {
    "avx512vbmi": ("+avx512vbmi", "llvm.x86.avx512.permvar.qi.512", 64),
    "avx512": ("+avx512bw", "llvm.x86.avx512.pshuf.b.512", 64),
    "avx2": ("+avx2", "llvm.x86.avx2.pshuf.b", 32),
    "neon": ("+neon", "llvm.aarch64.neon.tbl1.v16i8", 16),
}


def choose_variant(triple: str, features: str) -> str:
    if triple.startswith(("aarch64", "arm64")):
        return "neon"
    present = features.split(",") if triple.startswith("x86_64") else []
    return next((name for name, (flag, _, _) in VARIANTS.items() if flag in present), "plain")


def pick_lanes(builder: Any, left: Any, lanes: Any, right: Any = None) -> Any:
    """The listed lanes of `left` followed by `right`."""
    order = ir.VectorType(ir.IntType(32), len(lanes))(list(lanes))
    return builder.shuffle_vector(left, left if right is None else right, order)


def emit_lookup(builder: Any, variant: str, table: Any, codes: Any) -> Any:
    """table[code & 15] for each of 64 bytes."""
    if variant != "avx512vbmi":  # That one reads six bits, and the table repeats to match.
        codes = builder.and_(codes, codes.type([15] * 64))
    if variant == "plain":
        found = codes
        for lane in map(ir.IntType(32), range(64)):
            entry = builder.extract_element(table, builder.extract_element(codes, lane))
            found = builder.insert_element(found, entry, lane)
        return found
    _, name, width = VARIANTS[variant]
    table = pick_lanes(builder, table, [lane % 16 for lane in range(width)])
    signature = ir.FunctionType(table.type, [table.type, table.type])
    instruction = get_or_insert_function(builder.module, signature, name)
    parts = [
        builder.call(instruction, [table, pick_lanes(builder, codes, range(at, at + width))])
        for at in range(0, 64, width)
    ]
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [pick_lanes(builder, a, range(2 * a.type.count), b) for a, b in pairs]
    return parts[0]
