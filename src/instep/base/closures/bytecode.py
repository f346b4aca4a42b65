"""What a function's code does with each name that it uses. Whatever is not recognised counts as `ANYTHING`."""

import collections
import dis
import functools
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

Uses = frozenset[Any]  # of the three below, of keys and of attributes
ANYTHING, LENGTH, STORE = object(), object(), object()
ALL: Uses = frozenset([ANYTHING])
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")


class Key(NamedTuple):
    """It takes the item of a constant key."""

    key: str


class Attribute(NamedTuple):
    """It takes an attribute, and does `uses` with that."""

    name: str
    uses: Uses


class Names(NamedTuple):
    """The uses of each name, in a function and in those within it."""

    of_globals: dict[str, Uses]
    of_cells: dict[str, Uses]
    of_first_argument: Uses
    of_others: Uses  # of every value that it gets in another way
    imports: frozenset[str]


@functools.lru_cache(4096)
def names_in(code: types.CodeType) -> Names:
    """Those of a function's code."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    first = code.co_varnames[0] if code.co_argcount else None
    of_globals: dict[str, set[Any]] = collections.defaultdict(set)
    of_locals: dict[Any, set[Any]] = collections.defaultdict(set)
    others, imports, index = set(), set(), 0
    while index < len(steps):
        step, index = steps[index], index + 1
        if step.opname in (*_ATTRIBUTE_LOADS, "STORE_ATTR"):
            use, index = _use(steps, index - 1, follows_a_name=False)
            others.add(use)
        elif step.opname == "IMPORT_NAME":
            imports.add(step.argval)
        elif step.opname == "IMPORT_FROM":
            others.add(Attribute(step.argval, ALL))
        elif step.argval in ("getattr", "hasattr") and (name := _constant_attribute(steps[index : index + 3])):
            others.add(Attribute(name, ALL))
        elif step.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            (of_globals if step.opname == "STORE_GLOBAL" else of_locals)[step.argval].add(STORE)
        elif "LOAD_FAST" in step.opname and isinstance(step.argval, tuple):  # two at once
            for name in step.argval:
                of_locals[name].add(ANYTHING)
        elif step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") or step.opname.startswith("LOAD_FAST"):
            use, index = _use(steps, index, follows_a_name=True)
            (of_globals if step.opname == "LOAD_GLOBAL" else of_locals)[step.argval].add(use)
    for inner in (names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)):
        for table, theirs in ((of_globals, inner.of_globals), (of_locals, inner.of_cells)):
            for name, uses in theirs.items():
                table[name] |= uses
        others |= inner.of_others | inner.of_first_argument
        imports |= inner.imports
    of_first = of_locals.pop(first, set()) | (ALL if first is None or "super" in of_globals else set())
    of_cells = {name: frozenset(of_locals.pop(name, ())) for name in code.co_freevars}
    frozen = {name: frozenset(uses) for name, uses in of_globals.items()}
    return Names(
        frozen, of_cells, frozenset(of_first), frozenset(others.union(*of_locals.values())), frozenset(imports)
    )


def _use(steps: Sequence[dis.Instruction], index: int, follows_a_name: bool) -> tuple[Any, int]:
    """What happens to the value that has just been loaded, and the first instruction after that."""
    step, after = steps[index], steps[min(index + 1, len(steps) - 1)]
    if follows_a_name and step.is_jump_target:  # Another value may come here too.
        return ANYTHING, index
    is_key = after.opname == "LOAD_CONST" and isinstance(after.argval, str)
    if follows_a_name and step.opname in _ATTRIBUTE_LOADS and step.argval == "get" and is_key:
        is_whole = not steps[index + 2].opname.startswith(
            ("BINARY", "LOAD_ATTR", "LOAD_METHOD", "LOAD_FAST", "LOAD_DEREF")
        )
        return Key(after.argval) if is_whole else ANYTHING, index
    if step.opname in _ATTRIBUTE_LOADS:
        use, end = _use(steps, index + 1, follows_a_name=True)
        return Attribute(step.argval, frozenset([use])), end
    if step.opname == "STORE_ATTR":
        return Attribute(step.argval, frozenset([STORE])), index + 1
    is_item = after.opname in ("BINARY_SUBSCR", "STORE_SUBSCR") or after.argrepr == "[]"
    if step.opname == "LOAD_CONST" and isinstance(step.argval, str) and is_item:
        return Key(step.argval), index
    start = next((n for n in reversed(range(index)) if steps[n].opname not in _ATTRIBUTE_LOADS), 0)
    is_length = start and steps[start - 1].argval == "len" and step.opname in ("PRECALL", "CALL")
    return LENGTH if is_length else ANYTHING, index


def _constant_attribute(steps: Sequence[dis.Instruction]) -> str | None:
    """The name in `getattr(value, "name")`."""
    if len(steps) < 3 or not steps[0].opname.startswith("LOAD") or steps[2].opname.startswith(("BINARY", "LOAD_FAST")):
        return None
    return steps[1].argval if steps[1].opname == "LOAD_CONST" and isinstance(steps[1].argval, str) else None
