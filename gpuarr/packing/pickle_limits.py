"""What a pickle would cost to load, found from its opcodes before any unpickler sees it.

A few bytes can refer to everything before them, so each level of nesting can double a value, and
hashing or copying it then never ends. Here a value weighs as much as it would with nothing shared.
"""

import io
import pickle
import pickletools
import re
from collections import Counter
from functools import cache, lru_cache
from typing import BinaryIO

from gpuarr.errors import UnsupportedError
from gpuarr.formats import limits

MAX_DEPTH = 256  # hashing a tuple recurses in C, with no check
_MOST_EQUAL_HASHES = 64  # a dict compares a key with every other of its hash
_MEMO_SLOT_BYTES = 16  # the memo is an array, which grows to twice the highest index
_OPCODE_BYTES = 8  # so that those which build nothing count too
_OUTLINED_BYTES = 8 << 10

_ROLES = {
    name: role
    for role, names in {
        "put": "PUT BINPUT LONG_BINPUT MEMOIZE",
        "get": "GET BINGET LONG_BINGET DUP",
        "mark": "MARK",
        "long": "INT LONG LONG1 LONG4",
        "fill": "APPEND APPENDS SETITEM SETITEMS ADDITEMS",
        "set state": "BUILD",
        "call": "REDUCE NEWOBJ NEWOBJ_EX INST OBJ BINPERSID",
        "drop": "POP POP_MARK STOP",
        "none": "PROTO FRAME READONLY_BUFFER",
    }.items()
    for name in names.split()
}


def _operands(opcode: pickletools.OpcodeInfo) -> int | None:
    """How many values it takes off the stack, or None for all since the last mark."""
    if pickletools.markobject in opcode.stack_before:
        return None
    count = len(opcode.stack_before)
    return count - 1 if _ROLES.get(opcode.name) in ("fill", "set state") else count


_STEPS = {
    opcode: (
        _ROLES.get(opcode.name, "join" if opcode.stack_before else "constant"),
        _operands(opcode),
    )
    for opcode in pickletools.opcodes
}


class _Value:
    __slots__ = ("depth", "is_shared", "weight")

    def __init__(self, weight: int) -> None:
        self.weight, self.depth, self.is_shared = weight, 0, False


def check_pickle(stream: BinaryIO, path: str, file_bytes: int) -> None:
    """Pass over one pickle, and refuse it if it is far larger loaded than stored.

    Raises ValueError if it is cut short or malformed.
    """
    try:
        _weigh(stream, path, file_bytes)
    except (LookupError, OverflowError) as error:
        raise ValueError("the pickle refers to a value that it does not hold") from error


def check_sample(pickled: bytes, path: str, file_bytes: int) -> None:
    """The same, but quick for the many files of a folder that differ only in numbers and text."""
    if len(pickled) > _OUTLINED_BYTES or not _is_harmless(tuple(_tokens().findall(pickled))):
        check_pickle(io.BytesIO(pickled), path, file_bytes)


@cache
def _tokens() -> re.Pattern[bytes]:
    """Captures each of torch.save's usual opcodes, but nothing for a number or a short text.

    From any other opcode on, it captures all that is left.
    """
    texts = b"|".join(rb"\x%02x\0\0\0.{%d}" % (length, length) for length in range(256))
    constants = rb"K.|M..|J....|G.{8}|X(?:%s)" % texts
    others = rb"(?:[qh\x80].|[()\]}NQRabestu\x85-\x89]|c[^\n]*\n[^\n]*\n)+"
    return re.compile(rb"%s|(%s|.+)" % (constants, others), re.DOTALL)


@lru_cache(64)
def _is_harmless(tokens: tuple[bytes, ...]) -> bool:
    outline = b"".join(token or pickle.NONE for token in tokens)
    try:
        check_pickle(io.BytesIO(outline), "", 0)
    except (ValueError, UnsupportedError):
        return False
    return True


def _weigh(stream: BinaryIO, path: str, file_bytes: int) -> None:
    stack: list[_Value] = []
    marks: list[int] = []
    memo: dict[int, _Value] = {}
    longs: set[int] = set()
    hashes: Counter[int] = Counter()
    spent, room = 0, limits.room(file_bytes)
    for opcode, argument, _ in pickletools.genops(stream):
        role, count = _STEPS[opcode]
        spent += _OPCODE_BYTES
        if role == "put":
            index = len(memo) if argument is None else argument
            if index * _MEMO_SLOT_BYTES > room:
                limits.check_room(path, "a pickle's memo", index * _MEMO_SLOT_BYTES, file_bytes)
            memo[index] = stack[-1]
        elif role == "constant":
            weight = limits.OBJECT_BYTES
            if isinstance(argument, str | bytes | bytearray):
                weight += len(argument)
            stack.append(_Value(weight))
            spent += weight
        elif role == "mark":
            marks.append(len(stack))
        elif role == "get":
            value = stack[-1] if argument is None else memo[argument]
            value.is_shared = True
            stack.append(value)
            spent += value.weight
        elif role == "long":
            assert isinstance(argument, int)
            if argument not in longs:
                longs.add(argument)
                hashes[hash(argument)] += 1
            if hashes[hash(argument)] > _MOST_EQUAL_HASHES:
                raise limits.over_limit(path, "many integers of one hash", str(_MOST_EQUAL_HASHES))
            stack.append(_Value(limits.OBJECT_BYTES + argument.bit_length() // 8))
            spent += stack[-1].weight
        elif role != "none":
            start = marks.pop() if count is None else len(stack) - count
            if start < (marks[-1] if marks else 0):
                raise IndexError
            parts = stack[start:]
            del stack[start:]
            if role != "drop":
                spent += _combine(role, parts, stack, path)
        if spent > room:
            limits.check_room(path, "pickled values", spent, file_bytes)


def _combine(role: str, parts: list[_Value], stack: list[_Value], path: str) -> int:
    """Put the parts into a new value, or into the one on top. Gives the cost of that."""
    weight = depth = 0
    for part in parts:
        weight += part.weight
        depth = max(depth, part.depth + 1)
    if depth > MAX_DEPTH:
        raise limits.over_limit(path, "values that are nested too deeply", f"{MAX_DEPTH} levels")
    if role in ("join", "call"):
        stack.append(_Value(limits.OBJECT_BYTES))
    whole = stack[-1]
    # What already holds it would weigh too little. Only a cycle is pickled in this order.
    if role == "fill" and whole.is_shared:
        raise UnsupportedError(
            f"{path} holds a list or a dict that contains itself: save it again without the cycle"
        )
    whole.weight += weight
    whole.depth = max(whole.depth, depth)
    return limits.OBJECT_BYTES + (weight if role in ("call", "set state") else 0)
