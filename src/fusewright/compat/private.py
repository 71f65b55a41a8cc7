"""Private names of Transformers. One that has moved fails where it is used, and not at import."""

import pkgutil
from typing import Any, NoReturn

from fusewright.errors import MovedName


def private(path: str) -> Any:
    """The object at `module:name`. A stand-in can be subclassed, and nothing is an instance of it."""
    try:
        return pkgutil.resolve_name(f"transformers.{path}")
    except (ImportError, AttributeError):
        return _Moved("Moved", (), {"moved": f"this Transformers has no {path.replace(':', '.')}"})


def moved(*items: Any) -> str | None:
    """Says which of these is a stand-in."""
    return next((item.moved for item in items if isinstance(item, _Moved)), None)


class _Moved(type):
    moved: str

    def _refuse(cls, *_: Any, **__: Any) -> NoReturn:
        raise MovedName(cls.moved)

    __call__ = __iter__ = _refuse

    def __getattr__(cls, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        cls._refuse()
