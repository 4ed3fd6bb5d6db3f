"""Extracts a function's tokens and variable reads from its bytecode, independently of the Python version."""

import dis
import inspect
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

_CONSTANT_OPCODES = ("LOAD_CONST", "RETURN_CONST", "LOAD_SMALL_INT")
_ATTRIBUTE_OPCODES = ("LOAD_ATTR", "LOAD_METHOD")
_FORMAT_OPCODES = ("FORMAT_VALUE", "FORMAT_SIMPLE", "CONVERT_VALUE")
_OPERATOR_OPCODES = ("BINARY_OP", "COMPARE_OP", "UNARY_NEGATIVE", "UNARY_INVERT")


class Token(NamedTuple):
    """A name, an operator or a literal."""

    is_literal: bool
    value: Any


class Accessor(NamedTuple):
    """`.key` or `[key]`, with a constant key."""

    is_attribute: bool
    key: Any


class VariableRead(NamedTuple):
    """An expression such as `config.env["scale"]`, whose variable is a global or in the function's closure."""

    name: str
    is_global: bool
    accessors: tuple[Accessor, ...]


def get_tokens(code: types.CodeType) -> list[Token]:
    """Return the tokens of `code` and of the functions nested in it, in the order of the source text.

    The order of instructions is not stable: Python 3.12 inlines comprehensions, and duplicates or moves blocks.
    """
    tokens = {}
    for nested_code, _ in _walk_code(code, frozenset()):
        for instruction in dis.get_instructions(nested_code):
            token = _get_token(instruction, nested_code)
            if token is not None:
                positions = instruction.positions or dis.Positions()
                end = (positions.end_lineno or 0, positions.end_col_offset or 0)
                tokens[end, token.is_literal, ascii(token.value)] = token
    return [tokens[key] for key in sorted(tokens)]


def get_variable_reads(code: types.CodeType) -> set[VariableRead]:
    """Return the reads of outer variables, except of those that `code` assigns or only formats into a string."""
    reads = set()
    assigned_names = set()
    for nested_code, free_names in _walk_code(code, frozenset(code.co_freevars)):
        instructions = [
            instruction for instruction in dis.get_instructions(nested_code) if instruction.opname != "EXTENDED_ARG"
        ]
        for index, instruction in enumerate(instructions):
            is_global = instruction.opname.endswith("_GLOBAL")
            if not is_global and not (instruction.opname.endswith("_DEREF") and instruction.argval in free_names):
                continue
            if not instruction.opname.startswith("LOAD_"):
                assigned_names.add(instruction.argval)
                continue
            accessors, next_opname = _parse_accessors(instructions, index + 1)
            if next_opname not in _FORMAT_OPCODES:
                reads.add(VariableRead(instruction.argval, is_global, accessors))
    return {read for read in reads if read.name not in assigned_names}


def _walk_code(code: types.CodeType, free_names: frozenset[str]) -> Iterator[tuple[types.CodeType, frozenset[str]]]:
    """Yield each function body, with those of `free_names` that it does not shadow."""
    if code.co_flags & inspect.CO_NEWLOCALS:  # A class body has entries that each version of Python adds to.
        yield code, free_names
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _walk_code(constant, free_names.intersection(constant.co_freevars))


def _get_token(instruction: dis.Instruction, code: types.CodeType) -> Token | None:
    if instruction.opname == "KW_NAMES":  # From Python 3.13 on, this is a LOAD_CONST.
        return Token(True, code.co_consts[instruction.arg or 0])
    if instruction.opname in _CONSTANT_OPCODES:
        is_implicit = instruction.argval is None or inspect.iscode(instruction.argval)
        return None if is_implicit else Token(True, instruction.argval)
    if instruction.opcode in dis.hasname:
        return Token(False, instruction.argval)
    if instruction.opname in _OPERATOR_OPCODES and not _is_subscript(instruction):
        symbol = instruction.argval if instruction.opname == "COMPARE_OP" else instruction.argrepr
        return Token(False, symbol or instruction.opname.lower())
    return None


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or (instruction.opname == "BINARY_OP" and instruction.argrepr == "[]")


def _parse_accessors(instructions: Sequence[dis.Instruction], index: int) -> tuple[tuple[Accessor, ...], str]:
    """Return the accessors that start at `index`, and the name of the opcode that follows them."""
    accessors = []
    while True:
        instruction = instructions[index]
        if instruction.opname in _ATTRIBUTE_OPCODES:
            accessors.append(Accessor(True, instruction.argval))
            index += 1
        elif instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and _is_subscript(instructions[index + 1]):
            accessors.append(Accessor(False, instruction.argval))
            index += 2
        else:
            return tuple(accessors), instruction.opname
