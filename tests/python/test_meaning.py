"""A kernel computes what Python computes when it runs the same function."""

import itertools
import math
import types

import numpy as np
import pytest

import vyre_py as vy

INTEGERS = [-100, -7, -6, -1, 1, 2, 3, 7, 64]
FLOATS = [-7.5, -3.0, -0.0, 0.0, 0.1, 1.0, 2.5, 6.0, 1e18, math.inf, math.nan]
PRIMES = (2, 3, 5, 7)
GRID = np.array([[1, -2, 3], [4, 5, -6]], np.int64)
STEPS = np.array([4, -9], np.int64)
SHIFT, WIDE = -7, 70
settings = types.SimpleNamespace(scale=3)


def same(function, device, *columns, type=vy.i64, result=None):
    """Compares a function of two values over every pair of the columns."""
    result = result or type

    @vy.kernel(workgroup=32)
    def apply(a: vy.In[type], b: vy.In[type], y: vy.Out[result]):
        i = vy.global_id.x
        if i < len(y):
            y[i] = function(a[i], b[i])

    pairs = list(itertools.product(*columns))
    a, b = (np.array(column, type) for column in zip(*pairs, strict=True))
    y = np.zeros(len(pairs), result)
    apply(a, b, y, device=device)
    assert list(map(repr, y.tolist())) == [repr(function(*pair)) for pair in pairs]


@vy.function
def floored(a: int, b: int) -> int:
    c = a
    c //= b
    c %= 5
    return a // b * 1000 + a % b * 10 + c + SHIFT // 2 + SHIFT % 4 + -7 // 2


@vy.function
def shifted(a: int, b: int) -> int:
    count = abs(b) * 9
    return (a >> count) + (a >> WIDE) + ((a << count) & 0xFFFF) + int((1 << count) & 0xFFFFFFF)


@vy.function
def branches(a: int, b: int) -> int:
    """Docstrings are fine."""
    if a < b <= 3:
        kind = 1
    elif not (a > 0 or b > 0):
        kind = -1
    elif a == b:
        return 99
    else:
        if a > 5:  # noqa: SIM108
            kind = 7
        else:
            kind = 8
    while True:
        last = a
        a //= 2
        if -2 < a < 2:
            break
    return kind * 1000 + last + (a if b > 0 else -b)


@vy.function
def ranges(a: int, b: int) -> int:
    total: int = 0
    for i in range(a, 5, b):
        total = (total * 3 + i) % 1009
    for i in range(b, a, -3):
        if i % 2 == 0:
            continue
        total += i
    for j in STEPS:
        total += int(j)
    k = a
    for k in range(b):
        k += 1
        total -= k
    return total * 100 + k


@vy.function
def divide(a: int, b: int = 4) -> tuple[int, int]:
    return a // b, a % b


@vy.function
def tuples(a: int, b: int) -> int:
    q, r = divide(b=b, a=a)
    a, b = b, a + b
    q, b = divide(q + b)
    x = y = a
    x += 1
    return (((q * 7 + r) * 7 + a) * 7 + b) * x - y


@vy.function
def tables(a: int, b: int) -> int:
    picked = (
        int(GRID[a % 2][b % 3 - 3]) + int(GRID[-1, -2]) + int(PRIMES[a % 4]) + PRIMES[1] + int(PRIMES[-1])
    )
    return picked * settings.scale + len_of_primes() + min(a, b, 2) * max(a, b) + a**3 + 2**5 + pow(b, 0)


@vy.function
def len_of_primes() -> int:
    return int(len(PRIMES))  # noqa: RUF046


@vy.function
def whole(a: float, b: float) -> int:
    return (
        round(a) + 10 * math.floor(b) + 100 * math.ceil(a) + 1000 * math.trunc(b) + int(a) + math.ceil(7 / 2)
    )


@vy.function
def float_quotient(a: float, b: float) -> float:
    return a // b


@vy.function
def float_remainder(a: float, b: float) -> float:
    return a % b


@vy.function
def least(a: float, b: float) -> float:
    return min(a, b)


@vy.function
def greatest(a: float, b: float) -> float:
    return max(a, b, -float("inf"))


@vy.function
def mathematics(a: float, b: float) -> float:
    half = 1 / 2
    if math.isnan(a) or not math.isfinite(a):
        return math.pi
    return math.copysign(math.sqrt(math.fabs(a)), b) * half + math.fmod(a, 2.0) + a**2 + math.log(2)


@pytest.mark.parametrize("function", [floored, shifted, branches, ranges, tuples, tables])
def test_integers(function, device):
    same(function, device, [0, *INTEGERS], INTEGERS)


@pytest.mark.parametrize("function", [float_quotient, float_remainder])
def test_float_division(function, device):
    same(function, device, FLOATS, [value for value in FLOATS if value != 0], type=vy.f64)


@pytest.mark.parametrize("function", [least, greatest, mathematics])
def test_floats(function, device):
    same(function, device, FLOATS, FLOATS, type=vy.f64)


def test_roundings_give_integers(device):
    values = [-2.5, -0.5, 0.5, 1.5, 2.5, 7.9]
    same(whole, device, values, values, type=vy.f64, result=vy.i64)


def test_unsigned_ranges_do_not_wrap(device):
    @vy.function
    def walk(a: vy.u32, b: vy.u32) -> vy.u32:
        total: vy.u32 = 0
        for i in range(a - 1, -1, -1):
            total = total * 2 + i
        for i in range(b - 2):
            total += i
        for i in range(a - 1, b, -2):
            total += i
        return total

    same(walk, device, range(6), range(6), type=vy.u32)


def test_plain_integers_go_below_zero(device):
    @vy.function
    def plain(a: vy.u64, b: vy.u64) -> int:
        k = 0
        k -= 1
        total = 100 if k < 0 else 200
        while k > -3:
            k -= 1
        for j in range(b % 4):
            total += PRIMES[j - 1] * k + (j - 2) // 2
        if a < len(PRIMES) - 6 or a == k:
            total = -total
        return total + int(k % (a | 1) % 7) + int(k // (a | 1)) + ((1 if a > 1 else 2) - 3 >> 1)

    same(plain, device, [0, 1, 5, 2**63, 2**64 - 3], range(4), type=vy.u64, result=vy.i64)


def test_differences_of_ids_go_below_zero(device):
    @vy.function
    def row(x: vy.In[int], n: vy.u64, y: vy.Out[int]) -> None:
        i = vy.global_id.x
        total = x[max(i - 2, 0)] + 10 * x[(i - 1) % n] + 100 * abs(i - 2) + 1000 * int(float(-i) < 0)
        for j in range(i - 1, i + 2):
            if 0 <= j < n:
                total += 10_000 * x[j]
        y[i] = total

    @vy.kernel(workgroup=4)
    def rows(x: vy.In[int], n: vy.u64, y: vy.Out[int]):
        row(x, n, y)

    x, y, expected = [1, 2, 3, 4], np.zeros(4, np.int64), [0] * 4
    rows(np.int64(x), 4, y, device=device)
    for i in range(4):
        ids = types.SimpleNamespace(global_id=types.SimpleNamespace(x=i))
        types.FunctionType(row.__code__, {"vy": ids})(x, 4, expected)
    assert y.tolist() == expected


def test_effects_keep_their_order_and_are_lazy(device):
    @vy.function
    def tick(log: vy.InOut[int], mark: int) -> int:
        log[0] += 1
        log[log[0]] = mark
        return mark

    @vy.function
    def run(log: vy.InOut[int], y: vy.InOut[int], a: int) -> None:
        y[tick(log, 1)] = tick(log, 2)
        y[0] = log[0] + (tick(log, 3) if a > 0 else tick(log, 4)) + log[0]
        if tick(log, 5) < tick(log, 6) < a < tick(log, 7):
            y[tick(log, 2)] //= tick(log, -3) if a > 1 else 1
        if a > 0 and (tick(log, 8) if a > 7 else 0) > 0:
            y[-1] += 1
        while (log[0] if a > 0 else 30) < 20:
            tick(log, 9)
        y[3], y[4] = y[4], y[3]
        y[tick(log, 5)] += tick(log, 10)
        y[a - 9] = -y[-2]

    @vy.kernel(workgroup=1)
    def once(log: vy.InOut[int], y: vy.InOut[int], a: int):
        run(log, y, a)

    for a in (0, 7, 9):
        expected = [0] * 32, list(range(10, 20))
        log, y = (np.array(values, np.int64) for values in expected)
        run(*expected, a)
        once(log, y, a, grid=1, device=device)
        assert (log.tolist(), y.tolist()) == expected


def test_prints(device, capsys):
    @vy.kernel(workgroup=1)
    def show(a: vy.i32):
        print("a {} =", a, f"and {a + 1}{{}} {a=}")

    show(-3, grid=1, device=device)
    printed = capsys.readouterr().out
    show.__wrapped__(-3)
    assert printed == capsys.readouterr().out


def test_constants_that_no_float_holds_are_compared_and_divided_exactly(device):
    odd, power, huge = 2**53 + 1, 2.0**53, 10**400

    @vy.kernel(workgroup=1)
    def exact(truths: vy.Out[bool], quotients: vy.Out[vy.f64]):
        truths[0] = odd == power
        truths[1] = power != odd
        truths[2] = power < odd
        truths[3] = odd <= power
        truths[4] = -power > -odd
        truths[5] = huge >= math.inf
        quotients[0] = odd / 3
        quotients[1] = -7 / odd
        quotients[2] = huge / (huge * 4)
        quotients[3] = odd / 3.0

    expected = [None] * 6, [None] * 4
    exact.__wrapped__(*expected)
    truths, quotients = np.zeros(6, bool), np.zeros(4)
    exact(truths, quotients, grid=1, device=device)
    assert (truths.tolist(), quotients.tolist()) == expected
