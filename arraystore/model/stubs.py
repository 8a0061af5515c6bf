"""For type checkers and editors only: the base of results whose real type depends on the data."""

from typing import Any


class Unchecked(Any):
    """A subclass lists the members that an editor offers, and is accepted wherever it is passed.

    It would pass for a number too, so it spells out the operators, or `x / 255` would be a `float`.
    """

    def __add__(self, other: object) -> Any: ...
    def __neg__(self) -> Any: ...

    __abs__ = __invert__ = __round__ = __neg__
    real: Any
    imag: Any
    __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __add__
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = __add__
    __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __rand__ = __ror__ = __rxor__ = __add__
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __add__
