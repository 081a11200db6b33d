"""One definition of each public method serves both the blocking and the async interface.

A generic base class holds the definitions, as generators of steps. `with_methods` makes real methods of them.
"""

import inspect
from collections.abc import Callable, Coroutine, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Concatenate, get_args, get_origin, overload

from knn_pg._db.runners import Runner
from knn_pg._db.steps import Steps, changing
from knn_pg._inputs.nesting import check_nesting_depth
from knn_pg._inputs.values import listed


class Blocking: ...


class Awaited: ...


class Connected[Mode: (Blocking, Awaited)]:
    _runner: Runner


@dataclass(frozen=True)
class _Definition:
    steps: Callable[..., Steps[Any]]
    reads: bool
    computes: bool
    reports: bool
    is_property: bool = False


if TYPE_CHECKING:

    class Method[**P, R]:
        @overload
        def __get__(self, bound: None, owner: type[Connected[Blocking]]) -> Callable[Concatenate[Any, P], R]: ...
        @overload
        def __get__(
            self, bound: None, owner: type[Connected[Awaited]]
        ) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]: ...
        @overload
        def __get__(self, bound: Connected[Blocking], owner: Any) -> Callable[P, R]: ...
        @overload
        def __get__(self, bound: Connected[Awaited], owner: Any) -> Callable[P, Coroutine[Any, Any, R]]: ...
        def __get__(self, bound: Any, owner: Any) -> Any: ...

    class Property[R]:
        @overload
        def __get__(self, bound: Connected[Blocking], owner: Any) -> R: ...
        @overload
        def __get__(self, bound: Connected[Awaited], owner: Any) -> Coroutine[Any, Any, R]: ...
        def __get__(self, bound: Any, owner: Any) -> Any: ...


def operation[**P, R](
    *, reads: bool = False, computes: bool = False, reports: bool = False
) -> "Callable[[Callable[Concatenate[Any, P], Steps[R]]], Method[P, R]]":
    """`reads`: a replica can answer it. `computes`: it would hold up an event loop.

    `reports`: it changes nothing either, but asks the primary. Any other operation needs psycopg 3.
    """
    define: Any = partial(_Definition, reads=reads, computes=computes, reports=reports)
    return define


def as_property[R](method: "Method[[], R]") -> "Property[R]":
    """An operation that is read, or awaited, without a call."""
    definition: Any = method
    return replace(definition, is_property=True)


def with_methods[C: type](cls: C) -> C:
    """Give a class the operations of its generic base, in the mode and with the types that it chose."""
    (base,) = vars(cls)["__orig_bases__"]
    types = dict(zip(get_origin(base).__parameters__, get_args(base), strict=True))
    for name, definition in vars(get_origin(base)).items():
        if isinstance(definition, _Definition):
            method = _method(definition, types)
            method.__module__, method.__qualname__ = cls.__module__, f"{cls.__qualname__}.{name}"
            setattr(cls, name, property(method) if definition.is_property else method)
        elif inspect.isfunction(definition) and not name.startswith("_"):
            setattr(cls, name, _add_argument_check(definition))
    return cls


def _method(definition: _Definition, types: Mapping[Any, type]) -> Any:
    steps, reads, computes = definition.steps, definition.reads, definition.computes
    changes = not (reads or definition.reports)
    check_arguments = _create_argument_check(steps)

    def blocking(self: Connected[Any], /, *args: Any, **kwargs: Any) -> Any:
        check_arguments(args, kwargs)
        if changes:
            return self._runner.run(lambda: changing(steps(self, *args, **kwargs)), reads, computes)
        if reads:
            args, kwargs = tuple(map(_rereadable, args)), kwargs and _rereadable_options(kwargs)
        return self._runner.run(lambda: steps(self, *args, **kwargs), reads, computes)

    async def awaited(self: Connected[Any], /, *args: Any, **kwargs: Any) -> Any:
        return await blocking(self, *args, **kwargs)

    method: Any = wraps(steps)(awaited if Awaited in types.values() else blocking)
    signature = inspect.signature(steps)
    result = get_args(signature.return_annotation)[-1]
    result = types.get(result, result)
    method.__annotations__ = steps.__annotations__ | {"return": result}
    method.__signature__ = signature.replace(return_annotation=result)
    return method


def _create_argument_check(method: Callable[..., Any]) -> Callable[[tuple[Any, ...], dict[str, Any]], None]:
    parameter_names = list(inspect.signature(method).parameters)[1:]

    def check_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for name, argument in (*zip(parameter_names, args, strict=False), *kwargs.items()):
            check_nesting_depth(argument, name)

    return check_arguments


def _add_argument_check(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a public method that is not an operation, such as `select_similar`."""
    check_arguments = _create_argument_check(method)

    @wraps(method)
    def checked_method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        check_arguments(args, kwargs)
        return method(self, *args, **kwargs)

    return checked_method


def _rereadable(given: Any) -> Any:
    """A read starts again if a replica fails or the model changes, and would find a generator used up."""
    if isinstance(given, Iterator) or (type(given) is list and given and isinstance(given[0], Iterator)):
        return [listed(each, "A row") if isinstance(each, Iterator) else each for each in listed(given, "A list")]
    return given


def _rereadable_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _rereadable_options(each) if type(each) is dict else _rereadable(each) for name, each in options.items()
    }
