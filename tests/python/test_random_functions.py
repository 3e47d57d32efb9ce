"""Random functions, with effects in every position, run as kernels and by Python."""

import random
import runpy
import textwrap

import numpy as np
import pytest

FILE = """\
import vyre_py as vy
@vy.function
def tick(m: vy.InOut[int], v: int) -> int:
    m[0] = (m[0] * 3 + v) % 101
    m[1] -= 1
    return m[0]
@vy.function
def f(m: vy.InOut[int], a: int, b: int) -> int:
    c = a ^ b
{body}
    return a + b + c
@vy.kernel(workgroup=1)
def k(m: vy.InOut[int], a: int, b: int, y: vy.Out[int]):
    y[0] = f(m, a, b)
"""

# A capital stands for a choice from that rule. The first choice of each ends the recursion.
RULES = {
    "V": ["a", "b", "c"],
    "E": [
        *("V", "V", "V", "(E + E)", "(E - 3)", "(E // (E | 1))", "(E % (E | 1))", "(E >> E % 90)", "(-E)"),
        *("(E if C else E)", "(E + (-2 if C else 2))", "tick(m, E)", "m[E % 8 - 4]", "min(E, E)"),
    ],
    "C": ["V < V", "E < E", "E <= E != E", "(C and C)", "(C or C)", "not E == 1"],
    "T": ["V", "m[E % 4]"],
    "S": [
        *("V = E", "T = E", "T += E", "T //= E | 1", "T, T = E, E", "if C: return E"),
        *("if C:\nB\nelif C:\nB\nelse:\nB", "if C:\nB\n    w = E\nelse:\n    w = E\nV += w"),
        "for V in range(E % 4, E % 5, E % 5 - 2 | 1):\nB\n    if C: continue\nB",
        "for V in range(E % 6, -1, -2):\nB\n    if C: break",
        "turns = 0\nwhile turns < 3 and C:\n    turns += 1\n    T -= E",
    ],
}

# The same, for variables that are given no type. Only `n` is declared, as a u64.
PLAIN_FILE = """\
import vyre_py as vy
primes = (2, 3, 5, 7)
@vy.function
def f(m: vy.InOut[int], n: vy.u64) -> int:
    a, b, c = 0, len(m), 3
{body}
    return (a * 1009 + b) * 1009 + c
@vy.kernel(workgroup=1)
def k(m: vy.InOut[int], n: vy.u64, y: vy.Out[int]):
    y[0] = f(m, n)
"""
PLAIN_RULES = RULES | {
    "E": [
        *("V", "V", "V", "2", "-1", "(E + E)", "(E - E)", "(E - 3)", "(E * 3)", "(-E)", "(~E)", "abs(E)"),
        *("(E // (E | 1))", "(E % (E | 1))", "(E >> E % 9)", "(1 << E % 5)", "(E & E)", "min(E, E)"),
        *("max(E, E)", "(E if C else E)", "(1 if C else 2)", "primes[E % 8 - 4]", "len(m)"),
    ],
    "C": [*RULES["C"], "E < 0", "V - len(m) < n", "n <= V - len(m)", "V - len(m) != n", "float(E) < 0.5"],
    "S": [
        *("V = E", "V = E", "V -= E", "V += E", "V //= E | 1", "V, V = E, E", "if C: return E"),
        *("m[E % 8 - 4] = E", "m[0] += E", "m[1] += int(max(V - len(m), n)) + int(min(n, V - len(m)))"),
        "m[2] += int((V - len(m)) % n) + int((V - len(m)) // n)",
        *("if C:\nB\nelse:\nB", "if C:\nB\n    w = E\nelse:\n    w = E\nV += w"),
        *("for V in range(E % 4 - 2, E % 5 - 1):\nB", "for V in range(E % 4, E % 5 - 3, -1):\nB"),
        *("for i in range(len(m) - 5 + E % 4):\n    V += i - 1", "for i in range(V % 3 - 2, n):\n    V -= i"),
    ],
}

# The same again, through functions with no annotations, on an N-d array and a compile-time `q`.
GENERIC_FILE = """\
import vyre_py as vy
primes = (2, 3, 5, 7)
@vy.function
def minus(a, b=1):
    return a - b
@vy.function
def either(c, a, b):
    if c:
        return a
    return b
@vy.function
def divided(a, b):
    return a // (b | 1), a % (b | 1)
@vy.function
def lowered(a, steps):
    for _ in range(steps % 3):
        a -= 2
    return a
@vy.function
def put(row, i, v):
    row[i % 8 - 4] = v
    return len(row)
@vy.function
def f(grid, n, q):
    m = grid[-1]
    a, b, c = 0, len(m), q
{body}
    return (a * 1009 + b) * 1009 + c
@vy.kernel(workgroup=1)
def k(grid: vy.InOut, n: vy.u64, y: vy.Out, q: vy.Const):
    y[0] = f(grid, n, q)
"""
GENERIC_RULES = PLAIN_RULES | {
    "E": [
        *PLAIN_RULES["E"],
        *("q", "q", "minus(E)", "minus(E, E)", "minus(b=E, a=E)", "either(C, E, E)", "lowered(E, E)"),
        *("grid.shape[0]", "put(grid[E % 4 - 2], E, E)"),
    ],
    "C": [*PLAIN_RULES["C"], "q < 0", "q in (3, 4)", "either(C, C, C)"],
    "S": [*PLAIN_RULES["S"], "V, V = divided(E, E)", "grid[E % 4 - 2, E % 8 - 4] += E"],
}


def expand(rules, letter, choose, depth):
    if letter == "B":
        return textwrap.indent(expand(rules, "S", choose, depth), "    ")
    if letter not in rules:
        return letter
    rule = rules[letter][0] if depth > 3 and letter != "V" else choose(rules[letter])
    return "".join(expand(rules, part, choose, depth + 1) for part in rule)


def generate(file, rules, source, folder):
    path = folder / "generated.py"
    path.write_text(file.format(body="\n".join(expand(rules, "B", source.choice, 0) for _ in range(4))))
    return path, runpy.run_path(str(path))


@pytest.mark.parametrize("seed", range(40))
def test_plain_integers_agree_with_python(seed, tmp_path):
    path, names = generate(PLAIN_FILE, PLAIN_RULES, random.Random(seed), tmp_path)
    for n in (1, 3):
        memory = [3, -4, 5, 9]
        m, y = np.array(memory, np.int64), np.zeros(1, np.int64)
        names["k"](m, n, y, grid=1, device="reference")
        assert (y[0], m.tolist()) == (names["f"](memory, n), memory), path.read_text()


@pytest.mark.parametrize("seed", range(12))
def test_generic_functions_agree_with_python(seed, tmp_path):
    path, names = generate(GENERIC_FILE, GENERIC_RULES, random.Random(seed), tmp_path)
    for n, q in ((1, 3), (3, -2)):
        memory = np.array([[1, 2, 3, 4], [3, -4, 5, 9]], object)
        grid, y = np.asfortranarray(memory, np.int64), np.zeros(1, np.int64)
        names["k"](grid, n, y, q, grid=1, device="reference")
        assert (y[0], grid.tolist()) == (names["f"](memory, n, q), memory.tolist()), path.read_text()


@pytest.mark.parametrize("seed", range(40))
def test_agrees_with_python(seed, tmp_path):
    source = random.Random(seed)
    path, names = generate(FILE, RULES, source, tmp_path)
    for _ in range(3):
        a, b, memory = source.randint(-9, 9), source.randint(-9, 9), [3, -4, 5, 9]
        m, y = np.array(memory, np.int64), np.zeros(1, np.int64)
        names["k"](m, a, b, y, grid=1, device="reference")
        assert (y[0], m.tolist()) == (names["f"](memory, a, b), memory), path.read_text()
