"""Instructions that each thread carries out alone, on registers."""

import numpy as np

from tests.simulator.threads import TYPES, encode


def _divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_ELEMENTWISE = {
    "add": np.add,
    "sub": np.subtract,
    "fma": lambda a, b, c: np.multiply(a, b, dtype=np.float64) + c,
    "div": _divide,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "min": lambda *values: np.fmin.reduce(values),
    "max": lambda *values: np.fmax.reduce(values),
    "copysign": lambda sign, size: np.copysign(size, sign),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "ex2": np.exp2,
    "lg2": np.log2,
    "tanh": np.tanh,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
}
_COMPARISONS = {
    **dict.fromkeys(["lt", "lo"], np.less),
    **dict.fromkeys(["le", "ls"], np.less_equal),
    **dict.fromkeys(["gt", "hi"], np.greater),
    **dict.fromkeys(["ge", "hs"], np.greater_equal),
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _sources(threads, instruction):
    return [threads.read(operand, instruction.type) for operand in instruction.operands[1:]]


def _finish(threads, instruction, values, type):
    if "ftz" in instruction.modifiers:
        values = np.where(abs(values) < 2.0**-126, 0 * values, values)
    if "sat" in instruction.modifiers and values.dtype.kind == "f":
        values = np.fmin(np.fmax(values, 0), 1)
    threads.write(instruction.operands[0], values, type)


def elementwise(threads, instruction):
    sources, type = _sources(threads, instruction), instruction.type
    if instruction.modifiers[-2:-1] == ("f32",):  # as in add.f32.bf16, whose last source and result are wide
        sources[-1], type = threads.read(instruction.operands[-1], "f32"), "f32"
        sources = [source.astype(np.float32) for source in sources]
    values = _ELEMENTWISE[instruction.name](*sources)
    if "NaN" in instruction.modifiers:
        values = np.where(np.isnan(sources).any(0), np.nan, values)
    _finish(threads, instruction, values, type)


def multiply(threads, instruction):
    """mul, and the integers' mad. `hi` keeps the product's upper half, and `wide` all of it."""
    (_, a, b, *addend), type = instruction.operands, instruction.type
    a, b = threads.read(a, type), threads.read(b, type)
    bits = 8 * a.itemsize
    if "hi" in instruction.modifiers:
        product = (a.astype(object if bits == 64 else f"{a.dtype.kind}8") * b >> bits).astype(a.dtype)
    elif "wide" in instruction.modifiers:
        type = f"{type[0]}{2 * bits}"
        product = a.astype(TYPES[type].stored) * b
    else:
        product = a * b
    _finish(threads, instruction, product + threads.read(*addend, type) if addend else product, type)


def shift(threads, instruction):
    target, value, distance = instruction.operands
    value = threads.read(value, instruction.type)
    distance = np.minimum(threads.read(distance, "u32"), 64).astype(value.dtype)
    threads.write(target, value << distance if instruction.name == "shl" else value >> distance)


def funnel_shift(threads, instruction):
    low, high, distance = (source.astype(np.uint64) for source in _sources(threads, instruction))
    both = high << 32 | low
    distance = distance & 31 if "wrap" in instruction.modifiers else np.minimum(distance, 32)
    values = both << distance >> 32 if "l" in instruction.modifiers else both >> distance
    threads.write(instruction.operands[0], values, "b32")


def extract_bits(threads, instruction):
    value, start, length = _sources(threads, instruction)
    bits = 8 * value.itemsize
    length = np.minimum(length, bits - start)
    threads.write(instruction.operands[0], value << bits - start - length >> bits - length)


def insert_bits(threads, instruction):
    field, value, start, length = _sources(threads, instruction)
    mask = (1 << length) - 1 << start
    threads.write(instruction.operands[0], value & ~mask | field << start & mask)


def permute_bytes(threads, instruction):
    low, high, selectors = _sources(threads, instruction)
    selectors = selectors[:, None] >> np.arange(0, 16, 4, dtype=np.uint32)
    chosen = np.take_along_axis(np.stack([low, high], 1).view(np.uint8), selectors & 7, 1)
    chosen = np.where(selectors & 8, (chosen >> 7) * 0xFF, chosen)  # the byte's sign
    threads.write(instruction.operands[0], chosen.view(np.uint32)[:, 0])


def truth_table(threads, instruction):
    a, b, c, table = _sources(threads, instruction)
    rows = (row for row in range(8) if table[0] >> row & 1)
    terms = [(a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows]
    threads.write(instruction.operands[0], np.bitwise_or.reduce(terms))


def compare(threads, instruction):
    (a, b), how = _sources(threads, instruction), instruction.modifiers[0]
    holds = _COMPARISONS[how.removesuffix("u")](a, b)
    threads.write(instruction.operands[0], holds | _COMPARISONS["nan"](a, b) if how[-1] == "u" else holds)


def select(threads, instruction):
    target, a, b, condition = instruction.operands
    dtype = TYPES[instruction.type].stored
    values = np.where(threads.read(condition, "pred"), threads.bits(a, dtype), threads.bits(b, dtype))
    threads.write(target, values)


def move(threads, instruction):
    """Also packs registers into a wider one, and unpacks them."""
    (target, source), dtype = instruction.operands, TYPES[instruction.type].stored
    if isinstance(target, list):
        parts = threads.bits(source, dtype).view(f"u{dtype.itemsize // len(target)}")
        for index, register in enumerate(target):
            threads.write(register, parts[index :: len(target)].copy())
    elif isinstance(source, list):
        part = np.dtype(f"u{dtype.itemsize // len(source)}")
        threads.write(target, np.stack([threads.bits(name, part) for name in source], 1).view(dtype)[:, 0])
    else:
        threads.write(target, threads.bits(source, dtype))


def convert(threads, instruction):
    (*options, type, _), target = instruction.modifiers, instruction.operands[0]
    values, *low = _sources(threads, instruction)
    if type == "tf32":
        threads.write(target, values.view(np.uint32) + 0x1000 & 0xFFFFE000)
    elif low:
        threads.write(target, encode(np.stack([*low, values], 1).ravel(), type))
    else:
        if options and options[0] in _TO_INTEGER:
            values = _TO_INTEGER[options[0]](values)
        elif options and options[0] in ("rz", "rm", "rp"):
            raise NotImplementedError("directed rounding")
        _finish(threads, instruction, values, type)


INSTRUCTIONS = dict.fromkeys(_ELEMENTWISE, elementwise) | {
    "mul": multiply,
    "mad": multiply,
    "shl": shift,
    "shr": shift,
    "shf": funnel_shift,
    "bfe": extract_bits,
    "bfi": insert_bits,
    "prmt": permute_bytes,
    "lop3": truth_table,
    "setp": compare,
    "selp": select,
    "mov": move,
    "cvt": convert,
}
