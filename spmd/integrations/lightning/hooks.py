"""Stands in for a module's or a callback's methods, for the length of one call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import LightningModule


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    getattr(owner, name)  # so that a trace guards the real value, and not this one
    own = object.__getattribute__(owner, "__dict__")  # `vars` would have it guard all of them
    was_own, before = name in own, own.get(name)
    own[name] = value
    try:
        yield
    finally:
        if was_own:
            own[name] = before
        else:
            del own[name]


def call_as_forward(model: LightningModule, method: Callable[..., Any], *args: Any) -> Any:
    """Makes the method's work one call of the model, as it is under DDP."""
    with contextlib.ExitStack() as stack:

        def forward(*args: Any) -> Any:
            stack.close()
            return method(*args)

        stack.enter_context(replaced(model, "forward", forward))
        return model(*args)
