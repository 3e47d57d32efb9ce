"""Checks that the project and its extras resolve beside each PyTorch from 2.6 on. It installs nothing.

It needs `uv`, whose resolver reads the wheels' metadata without fetching gigabytes. Name versions, such as
2.10.0, to check only those.
"""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FIRST_MINOR = 6
LAST_MINOR_OF_CUDA_12 = 10
SHOWN = ("torch", "cuda-bindings", "nvidia-nvjitlink", "nvidia-nvjitlink-cu12")


def resolve(*requirements: str) -> dict[str, str]:
    """The version of each package, for Linux. Empty if there is no solution."""
    command = ["uv", "pip", "compile", "--quiet", "--python-platform=x86_64-manylinux_2_28", "-"]
    done = subprocess.run(command, input="\n".join(requirements), capture_output=True, text=True)
    sys.stderr.write(done.stderr)
    return dict(re.findall(r"^([\w-]+)==(\S+)", done.stdout, re.MULTILINE))


def main() -> int:
    versions = sys.argv[1:]
    if not versions:
        newest = int(resolve("torch<3")["torch"].split(".")[1])
        versions = [f"2.{minor}.*" for minor in range(FIRST_MINOR, newest + 1)]
    failures = 0
    for version in versions:
        choices = ["", "[nvrtc,nvtx,hypothesis,torch]"]
        if int(version.split(".")[1]) <= LAST_MINOR_OF_CUDA_12:
            choices.append("[cu12]")
        for extras in choices:
            found = resolve(f"vyre-py{extras} @ {ROOT.as_uri()}", f"torch=={version}")
            failures += not found
            chosen = ", ".join(f"{name} {found[name]}" for name in SHOWN if name in found)
            print(f".{extras} torch=={version}: {chosen or 'NO SOLUTION'}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
