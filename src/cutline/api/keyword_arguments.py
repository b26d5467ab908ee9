"""Turns a function of one options dataclass into a public function whose parameters are the dataclass's fields."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, cast


def expand_arguments[**P, A, R](arguments_type: Callable[P, A]) -> Callable[[Callable[[A], R]], Callable[P, R]]:
    """Type checkers, `inspect.signature` and `help` see the fields, their defaults and their `Attributes:` entries."""
    return functools.partial(_expand, arguments_type, 0)


def expand_method_arguments[**P, A, R](
    arguments_type: Callable[P, A],
) -> Callable[[Callable[[Any, A], R]], Callable[Concatenate[Any, P], R]]:
    """As `expand_arguments`, for a method."""
    return functools.partial(_expand, arguments_type, 1)


def _expand(arguments_type: Any, receiver_count: int, function: Callable[..., Any]) -> Any:
    original_signature = inspect.signature(function)
    parameters = {**inspect.signature(arguments_type).parameters}
    # A class's own keywords come before the inherited ones.
    names = [name for base in arguments_type.__mro__[:-1] for name in inspect.get_annotations(base)]
    ordered_parameters = sorted(
        parameters.values(), key=lambda parameter: (parameter.kind, names.index(parameter.name))
    )
    signature = original_signature.replace(
        parameters=[*list(original_signature.parameters.values())[:receiver_count], *ordered_parameters]
    )

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            arguments = arguments_type(*args[receiver_count:], **kwargs)
        except TypeError as error:
            message = str(error).replace(f"{arguments_type.__qualname__}.__init__", function.__qualname__)
            raise TypeError(message) from None
        return function(*args[:receiver_count], arguments)

    cast(Any, wrapper).__signature__ = signature
    wrapper.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
    wrapper.__annotations__["return"] = original_signature.return_annotation
    sections = (inspect.cleandoc(base.__doc__ or "").partition("Attributes:")[2] for base in arguments_type.__mro__)
    wrapper.__doc__ = f"{inspect.getdoc(function)}\n\nArgs:{''.join(sections)}"
    return wrapper


def get_keywords(options: object, group: type | None = None) -> dict[str, Any]:
    """Return the fields of the dataclass `options`, or only those that it inherits from `group`, without copying."""
    return {field.name: getattr(options, field.name) for field in dataclasses.fields(cast(Any, group or options))}


def select_options[T](options: T, group: type[T]) -> T:
    """Return an instance of exactly `group`, a base class of `options`."""
    return group(**get_keywords(options, group))
