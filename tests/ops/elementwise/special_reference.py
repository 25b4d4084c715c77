"""Prints special_reference.inc: special functions and their derivatives, from mpmath."""

from collections.abc import Callable
from typing import Any

import mpmath as mp

mp.mp.dps = 700


def log_ndtr(x: Any) -> Any:
    return mp.log1p(-mp.ncdf(-x)) if x > 0 else mp.log(mp.ncdf(x))


def rows(name: str, function: Callable[[Any], Any], orders: int, points: list[float]) -> None:
    for x in points:
        step = mp.mpf(10) ** -40 * min(abs(x), 1)
        values = [mp.diff(function, mp.mpf(x), order, h=step) for order in range(orders + 1)]
        print(f"{{{name}, {x!r}, {{{', '.join(repr(float(value)) for value in values)}}}}},")


print("// Written by special_reference.py.")
points = [-300.25, -2.4, -1e-9, 1e-30, 0.3, 1.000001, 2.5, 11.9, 12.1, 1e3, 1e15]
rows("lgamma", lambda x: mp.re(mp.loggamma(x)), 4, points)
rows("polygamma_20", lambda x: mp.polygamma(20, x), 1, [-3.3, 0.01, 7.0, 31.5, 1e6])
rows("erfc", mp.erfc, 3, [-5.0, 0.4, 3.0, 26.0])
rows("erfinv", mp.erfinv, 3, [-1 + 2**-53, -0.9, 1e-200, 1e-9, 0.3, 0.51, 1 - 1e-9])
points = [-1e8, -300.0, -20.5, -19.5, -6.1, -5.9, -2.1, -1.9, 0.5, 6.0, 30.0]
rows("log_ndtr", log_ndtr, 4, points)
