"""A stand-in for a GPU: it steps through PTX, one thread after another, as NVIDIA's ISA describes.

It knows only the instructions that nodetune's kernels use.
"""

import ctypes
import itertools
import operator
import re
import struct

_COMPARISONS = {"lt": operator.lt, "ge": operator.ge, "eq": operator.eq, "ne": operator.ne}
_ARITHMETIC = {
    **dict.fromkeys(["mov", "cvta", "cvt"], lambda a: a),
    **dict.fromkeys(["mad", "fma"], lambda a, b, c: a * b + c),
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "xor")},
}
_IN_MEMORY = {"u32": ctypes.c_uint32, "u64": ctypes.c_uint64}
_NS_BETWEEN_READS = 1000


def parameter_types(ptx, name):
    declared = re.findall(r"\.param \.(\w+) (\w+)", _entry(ptx, name)[1])
    return {parameter: kind for kind, parameter in declared}


def launch(ptx, name, blocks, threads, arguments):
    """Run a kernel with these ctypes values. Addresses are this process's."""
    types = parameter_types(ptx, name)
    codes = {"u32": "I", "u64": "L", "f32": "f"}
    assert [codes[kind] for kind in types.values()] == [value._type_ for value in arguments]
    parameters = {name: value.value for name, value in zip(types, arguments, strict=True)}
    lines = [line.strip(" ;") for line in _entry(ptx, name)[2].splitlines()]
    program = [line for line in lines if line and not line.startswith(".reg")]
    for block, thread in itertools.product(range(blocks), range(threads)):
        special = {"%ctaid.x": block, "%ntid.x": threads, "%tid.x": thread, "%nctaid.x": blocks}
        _run_thread(program, {**parameters, **special})


def _entry(ptx, name):
    return re.search(rf"(?s)\.entry {name}\((.*?)\)\s*\{{(.*?)\}}", ptx)


def _run_thread(program, registers):
    clock, at = itertools.count(1 << 40, _NS_BETWEEN_READS), 0

    def value(operand):
        if operand == "%globaltimer":
            return next(clock)
        if operand.startswith("0f"):
            return struct.unpack(">f", bytes.fromhex(operand[2:]))[0]
        return int(operand) if operand.isdecimal() else registers[operand.strip("[]")]

    while (line := program[at]) != "ret":
        at += 1
        words = line.replace(",", "").split()
        if line.endswith(":") or (line[0] == "@" and not registers[words.pop(0)[1:]]):
            continue
        (name, *kinds), target, *sources = words[0].split("."), *words[1:]
        if name == "bra":
            at = program.index(f"{target}:")
            continue
        operands = [value(source) for source in sources]
        if name in ("st", "red"):
            cell = _IN_MEMORY[kinds[-1]].from_address(value(target))
            cell.value = operands[0] + (cell.value if name == "red" else 0)
        else:
            registers[target] = _result(name, kinds, operands)


def _result(name, kinds, operands):
    if name == "ld":
        is_parameter = kinds[0] == "param"
        return operands[0] if is_parameter else _IN_MEMORY[kinds[-1]].from_address(*operands).value
    if name == "setp":
        return _COMPARISONS[kinds[0]](*operands)
    result = _ARITHMETIC[name](*operands)
    if "f32" in kinds:
        return ctypes.c_float(result).value
    if isinstance(result, float):  # moved to a register of bits
        return struct.unpack("I", struct.pack("f", result))[0]
    return result % (1 << 64 if "wide" in kinds or "u64" in kinds else 1 << 32)
