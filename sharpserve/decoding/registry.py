"""The decoding methods by name.

To add a built-in method, write a module in methods/ and list its class below. User code calls
`register_method` instead, possibly after this module is imported, so read `METHODS` at call time.
"""

import re
from collections.abc import Hashable
from typing import TypeVar

from sharpserve.decoding.base import Method
from sharpserve.decoding.methods.activation import Activation
from sharpserve.decoding.methods.activation_dola import ActivationDola
from sharpserve.decoding.methods.context import Context
from sharpserve.decoding.methods.dola import Dola
from sharpserve.decoding.methods.grounded import Grounded
from sharpserve.decoding.methods.iti import Iti
from sharpserve.decoding.methods.ndad import Ndad
from sharpserve.decoding.methods.plain import Plain
from sharpserve.decoding.methods.rerank import Rerank
from sharpserve.decoding.methods.sled import Sled
from sharpserve.errors import StartupError

_BUILTIN_METHODS = (Plain, Activation, Ndad, Sled, Dola, ActivationDola, Iti, Context, Rerank, Grounded)

DEFAULT_METHOD = "activation"
METHODS: dict[str, type[Method]] = {cls.model_fields["method"].default: cls for cls in _BUILTIN_METHODS}

MethodT = TypeVar("MethodT", bound=Method)


def register_method(method_class: type[MethodT]) -> type[MethodT]:
    """Class decorator that registers a method under the default of its `method` field.

    Apply it before creating an `LLM` or starting the server.
    """
    if not (isinstance(method_class, type) and issubclass(method_class, Method)):
        raise TypeError(f"register_method takes a subclass of Method, not {method_class!r}.")
    path, name = _get_import_path(method_class), method_class.model_fields["method"].default
    if not (isinstance(name, str) and re.fullmatch("[a-z][a-z0-9_]*", name)):
        raise ValueError(f'{path} must declare its name in snake case: method: str = "my_method".')
    # The same class may be defined again, as when a notebook cell is run twice.
    if name in METHODS and (registered_path := _get_import_path(METHODS[name])) != path:
        raise ValueError(f"{name!r} is already the name of {registered_path}. Change `method` in {path}.")
    if method_class.process_logits is Method.process_logits:
        raise TypeError(f"{path} must implement process_logits.")
    for setting, field in method_class.model_fields.items():
        if setting in ("context", "prompt_length"):
            raise ValueError(f"{path}.{setting} is reserved for the request's own field. Rename the setting.")
        if not isinstance(field.default, Hashable):
            raise TypeError(f"{path}.{setting} must be hashable, to batch equal methods. Use a tuple.")
    METHODS[name] = method_class
    return method_class


def get_custom_methods() -> list[type[Method]]:
    """The classes that an engine in another process must register. They are pickled by import path."""
    custom_methods = [cls for cls in METHODS.values() if cls not in _BUILTIN_METHODS]
    for cls in custom_methods:
        if cls.__module__ == "__main__" or "<locals>" in cls.__qualname__:
            raise StartupError(
                f"The engine runs in another process, which can't import {_get_import_path(cls)}. "
                "Move the class to the top level of a module, and import that module from your script. "
                "Or serve with --no-engine-process and without --replicas."
            )
    return custom_methods


def _get_import_path(method_class: type[Method]) -> str:
    return f"{method_class.__module__}.{method_class.__qualname__}"
