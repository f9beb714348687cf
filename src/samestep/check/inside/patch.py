"""Wrap torch's functions. A rank is thrown away after its run, so nothing is ever unwrapped."""

import functools
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

from torch.jit._builtins import _register_builtin


def around(name: str, *owners: Any) -> Callable[[Callable[..., Any]], None]:
    """Send calls of `name` on each owner to the decorated function, with the original as first argument."""

    def install(replacement: Callable[..., Any]) -> None:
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
