"""A limit on the nesting depth of arguments, so that no code that walks them can overflow the stack."""

from collections import deque
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import chain
from typing import Any

from knn_pg.errors import InvalidInput

MAX_NESTING_DEPTH = 100

_COLLECTION = list | tuple | set | frozenset | deque


def check_nesting_depth(value: Any, name: str) -> None:
    """Raise `InvalidInput` if the containers in argument `name` nest too deeply or form a cycle. Uses no recursion."""
    value_type: type = type(value)
    if not _is_container(value_type):
        return
    containers = [value]
    for _ in range(MAX_NESTING_DEPTH):
        groups = list(map(_get_children, containers))
        # Long lists of scalars are common, and this finds their types without a Python-level loop.
        if not (container_types := set(filter(_is_container, set(map(type, chain.from_iterable(groups)))))):
            return
        # Deduplicated, because a cycle with two references would double the count at each level.
        containers = list({id(each): each for each in chain(*groups) if type(each) in container_types}.values())
    raise create_nesting_error(name)


def create_nesting_error(name: str) -> InvalidInput:
    return InvalidInput(
        f"{name} is nested more than {MAX_NESTING_DEPTH} levels deep, or contains itself. Flatten it: in a filter,"
        ' one "$and" or "$or" takes a list of any number of conditions.'
    )


@cache
def _is_container(value_type: type) -> bool:
    is_array_or_frame = hasattr(value_type, "__array__") and hasattr(value_type, "__len__")
    return is_array_or_frame or issubclass(value_type, Mapping | _COLLECTION)


def _get_children(container: Any) -> Iterable[Any]:
    """Return the elements that could be containers, in an iterable that can be read twice."""
    if isinstance(container, list | tuple) and container and type(container[0]) is float:
        return ()  # A vector. Scanning embeddings would be slow, and their conversion rejects any other element.
    if isinstance(container, _COLLECTION):
        return container
    if isinstance(container, Mapping):
        return container.values()
    if hasattr(type(container), "iloc") and container.ndim == 2:
        return [container.iloc[:, index] for index, dtype in enumerate(container.dtypes) if dtype.name == "object"]
    if getattr(getattr(container, "dtype", None), "name", None) == "object":  # NumPy or pandas.
        return container.__array__().ravel()
    return ()
