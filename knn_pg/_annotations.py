"""Libraries that public annotations refer to, imported only when an annotation is evaluated.

Frameworks evaluate annotations at run time with `typing.get_type_hints`, where a name that is imported under
TYPE_CHECKING is undefined. Use these modules inside a quoted annotation or a `type` statement, as in "np.ndarray".
"""

from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any

__all__ = ["DaskClient", "mpl_figure", "np", "pa", "sa"]


class _LazyModule:
    """Resolves each attribute on access, to `Any` if the library is not installed."""

    def __init__(self, module_name: str) -> None:
        self._module_name = module_name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Introspection probes for names such as __wrapped__, and must not cause an import.
            raise AttributeError(name)
        try:
            module = import_module(self._module_name)
        except ImportError:
            return Any
        return getattr(module, name)


class _NullInJsonSchema:
    """Pydantic metadata for an optional argument that JSON cannot express, so that its method still has a schema."""

    def __get_pydantic_json_schema__(self, *_: object) -> dict[str, str]:
        return {"type": "null"}


if TYPE_CHECKING:
    import distributed
    import matplotlib.figure as mpl_figure
    import numpy as np
    import pyarrow as pa
    import sqlalchemy as sa
else:
    distributed, np, pa, sa = map(_LazyModule, ("distributed", "numpy", "pyarrow", "sqlalchemy"))
    mpl_figure = _LazyModule("matplotlib.figure")

type DaskClient = Annotated[distributed.Client | None, _NullInJsonSchema()]
