"""A guard on public attributes: an assignment either takes effect, or raises or warns."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from replaystore._caller import warn
from replaystore.errors import InvalidValueError


class FixedAttributeError(InvalidValueError, AttributeError):
    """The attribute cannot be set on this object, or has no single value."""


class Guarded:
    """A base class that keeps an assignment such as `sampler.history = 4` from being silently ignored.

    Assigning a property with a setter takes effect, and so does replacing a method. A read-only property is refused.
    Any other name is stored with a warning, since a program may keep its own values there. A user's subclass may have
    further attributes of its own.

    Assignments are slower here, so hot paths keep their state in a plain object.
    """

    _constructed = False

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            member = getattr(type(self), name, None)
            if isinstance(member, property) and member.fset is None:
                label = type(self).__name__.lstrip("_")
                raise FixedAttributeError(f"{label}.{name} cannot be set. {_advice(self)}")
            if not isinstance(member, property) and not callable(member):
                _warn_of_no_effect(self, name)
        super().__setattr__(name, value)

    def _end_construction(self) -> None:
        """Activate the `setting`s. Drop a subclass's earlier assignments that equal them, so that they stay current."""
        self._constructed = True
        for name, value in list(vars(self).items()):
            member = getattr(type(self), name, None)
            with suppress(FixedAttributeError):
                if isinstance(member, setting) and member.fget and np.array_equal(value, member.fget(self)):
                    del vars(self)[name]


def _warn_of_no_effect(instance: Guarded, name: str) -> None:
    cls = type(instance)
    if cls.__module__.partition(".")[0] == __package__:
        label = cls.__name__.lstrip("_")
        warn(f"{label} has no setting {name!r}, so assigning it has no effect on the results. {_advice(instance)}")


def _advice(instance: Guarded) -> str:
    cls = type(instance)
    settable = [name for name in dir(cls) if getattr(getattr(cls, name, None), "fset", None)]
    settable = [name for name in settable if name not in vars(instance) and hasattr(instance, name)]
    choices = f" You can set: {', '.join(settable)}." if settable else ""
    return f"To change an argument, make a new object.{choices}"


if TYPE_CHECKING:
    setting = property
else:

    class setting(property):
        """A property that acts as a plain attribute wherever its setter cannot take effect.

        That is before `_end_construction`, so a subclass can run `self.gamma = gamma` before `super().__init__`. It is
        also where the setter raises `FixedAttributeError`, as `gamma` does in a `Mix` of `Windows`.
        """

        def __get__(self, instance, cls=None):
            if instance is not None and self.fget.__name__ in vars(instance):
                return vars(instance)[self.fget.__name__]
            return super().__get__(instance, cls)

        def __set__(self, instance, value):
            name = self.fget.__name__
            if not instance._constructed:
                vars(instance)[name] = value
                return
            try:
                super().__set__(instance, value)
            except FixedAttributeError:
                vars(instance)[name] = value
                _warn_of_no_effect(instance, name)
            else:
                vars(instance).pop(name, None)
