"""Read the script's source to see what a later epoch would do.

Cutting an epoch short would show it too, but would run the code that saves and uploads a trained model.
"""

import ast
import functools
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType

from samestep.check import stacks

Loop = tuple[str, int]  # file and line

_PURE = (ast.Name, ast.Attribute, ast.Constant, ast.Subscript, ast.BinOp, ast.operator, ast.Load)
_EXITS = (ast.Break, ast.Continue, ast.Return, ast.Raise, ast.Yield)
_WRAPPERS = {"enumerate", "tqdm", "len", "DataLoader"}
_AVERAGERS = {
    "average_parameters",
    "PeriodicModelAverager",
    "HierarchicalModelAverager",
    "LocalSGD",
    "parameters_to_vector",
}
_WEIGHTS = re.compile(r"param|weight|state_dict")


@functools.cache
def _nodes(file: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(Path(file).read_bytes())))
    except (OSError, SyntaxError, ValueError):
        return []


def enclosing_loops() -> set[Loop]:
    """The script's loops whose body is running now, and which may run it again."""
    loops = set()
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        file = frame.f_code.co_filename
        if stacks.is_users(file):
            for node in _nodes(file):
                if isinstance(node, ast.For | ast.While) and node.lineno >= frame.f_code.co_firstlineno:
                    inside = node.body[0].lineno <= frame.f_lineno <= (node.body[-1].end_lineno or 0)
                    if inside and not _runs_once(node, frame):
                        loops.add((file, node.lineno))
        frame = frame.f_back
    return loops


def _runs_once(loop: ast.For | ast.While, frame: FrameType) -> bool:
    if not isinstance(loop, ast.For):
        return False
    for call in ast.walk(loop.iter):
        if isinstance(call, ast.Call) and ast.unparse(call.func) in ("range", "trange"):
            if not all(isinstance(node, _PURE) for bound in call.args for node in ast.walk(bound)):
                return False
            try:
                bounds = [eval(ast.unparse(bound), frame.f_globals, frame.f_locals) for bound in call.args]
                return len(range(*bounds)) < 2
            except Exception:
                return False
    return False


def exhaustive_loop() -> str | None:
    """The place of the script's `for` that is starting now, if nothing in it can leave out an item."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    frame = next((each for each in frames if stacks.is_users(each.f_code.co_filename)), None)
    if frame is None:
        return None
    for loop in _nodes(frame.f_code.co_filename):
        if isinstance(loop, ast.For) and loop.lineno <= frame.f_lineno <= (loop.iter.end_lineno or 0):
            calls = {_callee(node) for node in ast.walk(loop.iter) if isinstance(node, ast.Call)}
            if calls <= _WRAPPERS and not any(isinstance(node, _EXITS) for node in ast.walk(loop)):
                return f"{Path(frame.f_code.co_filename).name}:{loop.lineno}"
    return None


def replaying_loop(loops: set[Loop]) -> str | None:
    """The place of one of `loops`, if none of the script's code could reseed a sampler."""
    if not loops or any(map(_may_reseed, _users_code(file for file, _ in loops))):
        return None
    file, line = min(loops)
    return f"{Path(file).name}:{line}"


def may_average_weights(script: str) -> bool:
    """Does the script have code that exchanges weights rather than gradients, as local SGD does?"""
    return any(map(_averages, _users_code([script])))


def _averages(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return _callee(node) in _AVERAGERS
    if not isinstance(node, ast.For):
        return False
    calls = [_callee(each) for each in ast.walk(node) if isinstance(each, ast.Call)]
    over_weights = _WEIGHTS.search(ast.unparse(node.target) + ast.unparse(node.iter))
    if not over_weights or not any(name.startswith(("all_reduce", "all_gather")) for name in calls):
        return False
    # An outer optimizer, as in DiLoCo, sends the weights' change as their gradient.
    text = ast.unparse(node)
    return not re.search(r"(?<!requires_)(?<!no_)grad", text) or bool(re.search(r"\.grad = .* - ", text))


def _users_code(more_files: Iterable[str]) -> Iterator[ast.AST]:
    """Every node of the user's files that have been imported."""
    modules = [module for module in list(sys.modules.values()) if hasattr(module, "__dict__")]
    for file in {*(vars(module).get("__file__") for module in modules), *more_files}:
        if not isinstance(file, str) or not file.endswith(".py"):
            continue
        if stacks.is_users(file) and Path(__file__).parents[2] not in Path(file).parents:
            yield from _nodes(file)


def _callee(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def _may_reseed(node: ast.AST) -> bool:
    if not isinstance(node, ast.Attribute):
        return isinstance(node, ast.Constant) and node.value == "set_epoch"
    assigned = isinstance(node.ctx, ast.Store) and node.attr in ("epoch", "seed")
    return node.attr == "set_epoch" or (assigned and "sampler" in ast.unparse(node.value).lower())
