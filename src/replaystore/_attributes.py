"""Assigning to a public attribute takes effect, or says that it does not."""

import inspect
from typing import TYPE_CHECKING, Any

from replaystore._caller import warn
from replaystore.errors import InvalidValueError

_arguments: set[str] = set()  # of the constructors of all guarded classes


class FixedAttributeError(InvalidValueError, AttributeError):
    """The attribute cannot be set on this object, or has no single value."""


def _is_ours(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == __package__


class Guarded:
    """Python lets a program assign any attribute, and nothing would read `sampler.history = 4`.

    Here a property with a setter takes effect, and so does replacing a method. A read-only property, or the name of a
    constructor's argument, is refused. Any other name is stored with a warning. A user's subclass may have any further
    attributes of its own.

    Assignments are slower here, so hot paths keep their state in a plain object.
    """

    _constructed = False

    def __init_subclass__(cls) -> None:
        if _is_ours(cls):
            _arguments.update(inspect.signature(cls.__init__).parameters)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            _check_assignment(type(self), name)
        object.__setattr__(self, name, value)


def _check_assignment(kind: type, name: str) -> None:
    member = getattr(kind, name, None)
    if _is_settable(member) or callable(member) or not _is_ours(kind):
        return
    settable = [other for other in dir(kind) if _is_settable(getattr(kind, other, None))]
    choices = f" You can set: {', '.join(settable)}." if settable else ""
    label = kind.__name__.lstrip("_")
    if isinstance(member, property) or name in _arguments:
        raise FixedAttributeError(f"{label}.{name} cannot be set. To change it, make a new object.{choices}")
    warn(f"{label} has no setting {name!r}, so assigning it has no effect on the results.{choices}")


def _is_settable(member: Any) -> bool:
    return isinstance(member, property) and member.fset is not None


if TYPE_CHECKING:
    setting = property
else:

    class setting(property):
        """A property that is a plain attribute until the constructor has set `_constructed`.

        So a user's subclass can run `self.gamma = gamma` before `super().__init__(data, gamma=self.gamma)`.
        """

        def __get__(self, instance, kind=None):
            if instance is not None and not instance._constructed and self.fget.__name__ in vars(instance):
                return vars(instance)[self.fget.__name__]
            return super().__get__(instance, kind)

        def __set__(self, instance, value):
            if instance._constructed:
                super().__set__(instance, value)
            else:
                vars(instance)[self.fget.__name__] = value
