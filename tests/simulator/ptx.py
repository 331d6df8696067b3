"""Reading a kernel's PTX into instructions."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple


class Address(NamedTuple):
    base: str
    offset: int


@dataclass(slots=True)
class Instruction:
    """`@!%p1 ld.global.v2.b32 {%r1, %r2}, [%rd1+8]` has the name ld, and the type b32."""

    name: str
    modifiers: tuple[str, ...]  # ending with the type
    operands: list  # each a register or literal, a list of them, or an Address
    predicate: str | None
    negated: bool
    source: str  # the line of Python that it came from, and its own text
    last_use_of: list[str] = field(default_factory=list)

    @property
    def type(self):
        return self.modifiers[-1]


class Kernel(NamedTuple):
    parameters: list[tuple[str, int]]  # name and bytes
    code: list[Instruction]
    labels: dict[str, int]


_STATEMENT = re.compile(r"(?:@(!?)(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")
_REGISTER = re.compile(r"%[a-z]+\d+")


def parse(ptx):
    head, body = ptx.split(".entry", 1)[1].split("\n{", 1)
    parameters = re.findall(r"\.param \.[a-z](\d+)[^,\n]*?(\w+_param_\d+)", head)
    files = dict(re.findall(r'\.file\s+(\d+) "(?:[^"]*/)?([^"]*)"', ptx))
    code, labels, place = [], {}, ""
    for line in body.split("$L__func_end0")[0].splitlines():
        line = line.partition("//")[0].strip()
        if line.startswith(".loc"):
            _, file, number, *_ = line.split()
            place = f"{files.get(file)}:{number}"
        elif line.endswith(":"):
            labels[line[:-1]] = len(code)
        else:
            statements = (statement.lstrip("{} \t") for statement in line.split(";"))
            code += [_instruction(text, place) for text in statements if text and text[0] != "."]
    _mark_last_uses(code, labels)
    return Kernel([(name, int(bits) // 8) for bits, name in parameters], code, labels)


def _instruction(text, place):
    negated, predicate, opcode, operands = _STATEMENT.match(text).groups()
    name, *modifiers = opcode.split(".")
    operands = [_operand(operand) for operand in _OPERAND.findall(operands)]
    return Instruction(name, tuple(modifiers), operands, predicate, bool(negated), f"{place}: {text}")


def _operand(text):
    if text[0] == "{":
        return [register.strip() for register in text[1:-1].split(",")]
    if text[0] == "[":
        base, _, offset = text[1:-1].replace(" ", "").partition("+")
        return Address(base, int(offset or "0", 0))
    return text


def _mark_last_uses(code, labels):
    """Most registers live within one basic block. Freeing them keeps the rest in the CPU's cache."""
    targets = {labels[instruction.operands[0]] for instruction in code if instruction.name == "bra"}
    block, first_block, last = 0, {}, {}
    for index, instruction in enumerate(code):
        block += index in targets
        for register in _REGISTER.findall(instruction.source):
            first_block.setdefault(register, block)
            last[register] = block, instruction
        block += instruction.name == "bra"
    for register, (block, instruction) in last.items():
        if first_block[register] == block:
            instruction.last_use_of.append(register)
