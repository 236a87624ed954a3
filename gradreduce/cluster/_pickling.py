"""cloudpickle, except that a class of the script arrives as the receiver's own class."""

import io
import pickle
import sys
from typing import Any

import cloudpickle


def dumps(obj: object) -> bytes:
    """Pickles `obj` for another process that runs the same script."""
    buffer = io.BytesIO()
    _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(obj)
    return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    # cloudpickle copies the classes of `__main__`. With a copy, `isinstance` and `==` are false
    # on the receiver, and JAX does not know it as a pytree.
    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, type) and _script_class(obj.__qualname__) is obj:
            try:
                copy = cloudpickle.dumps(obj)
            except Exception:  # Its methods may use a global, such as a file, that cannot travel.
                copy = None
            return _own_class_or_copy, (obj.__qualname__, copy)
        return super().reducer_override(obj)


def _script_class(qualified_name: str) -> type | None:
    found: object = sys.modules.get("__main__")
    for name in qualified_name.split("."):
        found = getattr(found, name, None)
    return found if isinstance(found, type) and found.__module__ == "__main__" else None


def _own_class_or_copy(qualified_name: str, copy: bytes | None) -> Any:
    own = _script_class(qualified_name)
    if own is not None:
        return own
    if copy is None:
        raise AttributeError(f"the script has not defined the class {qualified_name}")
    return pickle.loads(copy)
