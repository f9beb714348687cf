"""Wrap other libraries' functions. A rank is thrown away after its run, so nothing is ever unwrapped."""

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import BuiltinFunctionType, ModuleType
from typing import Any

from torch.jit._builtins import _register_builtin

Call = Callable[..., Any]


def around(name: str, *owners: Any) -> Callable[[Call], None]:
    """Send calls of `name` on each owner to the decorated function, with the original as first argument."""

    def install(replacement: Call) -> None:
        original = getattr(owners[0], name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        # TorchScript cannot compile the wrapper, so point it at the original.
        if isinstance(original, BuiltinFunctionType):
            _register_builtin(wrapper, f"aten::{name}")
        else:
            wrapper.__dict__["__prepare_scriptable__"] = lambda: original
        for owner in owners:
            setattr(owner, name, wrapper)

    return install


def with_arguments(name: str, *owners: Any, when: Call = lambda given: True, **values: Any) -> None:
    """Overrule some arguments of `name`, whether given by position or by keyword, if `when(given)`."""

    @around(name, *owners)
    def _(original: Call, /, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.arguments.update({key: value for key, value in values.items() if when(call.arguments.get(key))})
        return original(*call.args, **call.kwargs)


def after_import(name: str, patch: Callable[[ModuleType], None]) -> None:
    """Call `patch` on the module `name` if the script ever imports it."""

    def execute_and_patch(execute: Call, module: ModuleType) -> None:
        execute(module)
        patch(module)

    class Finder:
        def find_spec(self, fullname: str, *_: Any) -> ModuleSpec | None:
            if fullname != name:
                return None
            # A new list, since the import system is walking the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            spec = importlib.util.find_spec(name)
            if spec is not None:
                around("exec_module", spec.loader)(execute_and_patch)
            return spec

    sys.meta_path.insert(0, Finder())
