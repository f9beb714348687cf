"""Read the script's source to see what a later epoch would do.

Cutting an epoch short would show it too, but would run the code that saves and uploads a trained model.
"""

import ast
import functools
import sys
from pathlib import Path
from types import FrameType

from samestep.check import stacks

Loop = tuple[str, int]  # file and line

_PURE = (ast.Name, ast.Attribute, ast.Constant, ast.Subscript, ast.BinOp, ast.operator, ast.Load)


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
    for call in ast.walk(loop.iter) if isinstance(loop, ast.For) else ():
        if isinstance(call, ast.Call) and ast.unparse(call.func) in ("range", "trange"):
            if not all(isinstance(node, _PURE) for bound in call.args for node in ast.walk(bound)):
                return False
            try:
                bounds = [eval(ast.unparse(bound), frame.f_globals, frame.f_locals) for bound in call.args]
                return len(range(*bounds)) < 2
            except Exception:
                return False
    return False


def replaying_loop(loops: set[Loop]) -> str | None:
    """The place of one of `loops`, if none of the script's code could reseed a sampler."""
    if not loops:
        return None
    files = {
        vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__")
    }
    for file in {*files, *(file for file, _ in loops)}:
        if isinstance(file, str) and file.endswith(".py") and stacks.is_users(file):
            if Path(__file__).parents[2] in Path(file).parents:
                continue
            if any(map(_may_reseed, _nodes(file))):
                return None
    file, line = min(loops)
    return f"{Path(file).name}:{line}"


def _may_reseed(node: ast.AST) -> bool:
    if not isinstance(node, ast.Attribute):
        return isinstance(node, ast.Constant) and node.value == "set_epoch"
    assigned = isinstance(node.ctx, ast.Store) and node.attr in ("epoch", "seed")
    return node.attr == "set_epoch" or (assigned and "sampler" in ast.unparse(node.value).lower())
