"""Runs every speed benchmark, and draws their headline ratios as docs/performance.svg.

It needs a Hopper GPU, PyTorch, transformers, Triton, CuPy and numba-cuda.
"""

import argparse
import re
import subprocess
import sys
from html import escape
from pathlib import Path

HERE = Path(__file__).parent
SCRIPTS = [
    "bandwidth",
    "elementwise",
    "row_kernels",
    "rms_norm",
    "norms",
    "softmax",
    "primitives",
    "gemm",
    "gemm_fp8",
    "gemm_rows",
    "attention",
    "attention_backward",
    "attention_decode",
    "attention_example",
    "model",
    "model_replay",
    "../examples/train_twice",
]
SCRIPTS += ["compile_latency", "launch", "linear", "air", "cpu", "fault_checks", "simulator_checks"]
LABEL_WIDTH, UNIT, ROW, MOST = 430, 130, 24, 3


def run(script, *arguments):
    print(f"\n# {script}.py", flush=True)
    output = subprocess.check_output([sys.executable, HERE / f"{script}.py", *arguments], text=True)
    print(output, end="", flush=True)
    return output


def chart(ratios):
    width, height, level = LABEL_WIDTH + MOST * UNIT + 60, ROW * (len(ratios) + 2), LABEL_WIDTH + UNIT
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"',
        ' font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>',
        f'<text x="{level}" y="18" text-anchor="middle">1 = level with the peer; more is faster</text>',
    ]
    for row, (label, ratio) in enumerate(ratios, 1):
        top, length = ROW * row + 6, round(min(float(ratio), MOST) * UNIT)
        parts += [
            f'<text x="{LABEL_WIDTH - 8}" y="{top + 13}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{LABEL_WIDTH}" y="{top}" width="{length}" height="17" fill="#3b78b8"/>',
            f'<text x="{LABEL_WIDTH + max(length, UNIT) + 6}" y="{top + 13}">{ratio}</text>',
        ]
    return "\n".join([*parts, f'<path d="M{level} {ROW}V{height - 14}" stroke="black"/></svg>\n'])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--air", nargs="+", default=[], metavar="FILE", help="real expressions for air.py")
    parser.add_argument("--draw", type=Path, metavar="LOG", help="only draw, from an earlier run's output")
    options = parser.parse_args()
    if options.draw:
        output = options.draw.read_text()
    else:
        output = "".join(run(script, *(options.air if script == "air" else [])) for script in SCRIPTS)
    ratios = re.findall(r"^== (.*): (\S+)$", output, re.MULTILINE)
    (HERE.parent / "docs" / "performance.svg").write_text(chart(ratios))
