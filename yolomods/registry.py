"""Names for parts, so that graphs, configs and saved models can refer to them as plain data."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from torch import nn

from yolomods.errors import UserError, unknown_name

Part = TypeVar("Part")
Registered = TypeVar("Registered", bound=Callable[..., Any])


class Registry(Generic[Part]):
    """Classes or functions of one kind, by name."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._entries: dict[str, Callable[..., Part]] = {}

    def register(self, name: str) -> Callable[[Registered], Registered]:
        """A decorator that makes a class or function available under `name`."""

        def add(entry: Registered) -> Registered:
            taken = self._entries.get(name, entry)
            # The same definition may come again: a notebook cell runs twice.
            if (taken.__module__, taken.__qualname__) != (entry.__module__, entry.__qualname__):
                raise UserError(f"The {self.kind} name '{name}' is taken by {taken.__module__}.{taken.__qualname__}.")
            self._entries[name] = entry
            return entry

        return add

    def require(self, name: str) -> None:
        if name not in self._entries:
            raise unknown_name(self.kind, name, sorted(self._entries))

    def __getitem__(self, name: str) -> Callable[..., Part]:
        self.require(name)
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def call(self, name: str, inputs: tuple[Any, ...], options: Mapping[str, Any]) -> Part:
        """Call an entry, naming any option that it does not take."""
        entry = self[name]
        parameters = list(inspect.signature(entry).parameters.values())[len(inputs) :]
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            known = [parameter.name for parameter in parameters]
            if options and not known:
                raise UserError(f"The {self.kind} '{name}' takes no arguments.")
            for option in options:
                if option not in known:
                    raise unknown_name(f"'{name}' argument", option, known)
        return entry(*inputs, **options)


LAYERS: Registry[nn.Module] = Registry("layer")
register_layer = LAYERS.register
