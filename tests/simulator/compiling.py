"""Builds the shim into build/simulator, once for each state of its source and each build of torch."""

import fcntl
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from .activation import GPUS

_SOURCES = Path(__file__).resolve().parent / "shim"
_BUILD = _SOURCES.parents[2] / "build" / "simulator"


def shim():
    """The library's path. This does not import torch, which must come after the library."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    about = (torch / "version.py").read_text()
    major, minor = re.search(r"__version__ = .(\d+)\.(\d+)", about).groups()
    if any((torch / "lib" / name).exists() for name in ("libtorch_cuda.so", "libtorch_hip.so")):
        raise SystemExit(f"The simulated GPU needs a CPU build of torch, and {torch} is built for GPUs.")
    digest = hashlib.sha256(f"{torch}{about}".encode())
    for source in sorted(_SOURCES.iterdir()):
        digest.update(source.read_bytes())
    library = _BUILD / f"torch{major}.{minor}-{digest.hexdigest()[:12]}.so"
    if not library.exists():
        _BUILD.mkdir(parents=True, exist_ok=True)
        with open(library.with_suffix(".lock"), "w") as lock:  # ranks start together
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                _compile(torch, 100 * int(major) + int(minor), library)
    return library


def _compile(torch, release, library):
    compiler = os.environ.get("CXX", "g++")
    if not shutil.which(compiler):
        raise SystemExit(f"The simulated GPU needs a C++ compiler. Install {compiler}, or name another in CXX.")
    print(f"Building the simulated GPU: {library.name}", file=sys.stderr)
    plain = {name: value for name, value in os.environ.items() if name != GPUS}
    question = "import torch; print(int(torch._C._GLIBCXX_USE_CXX11_ABI))"
    abi = subprocess.check_output([sys.executable, "-c", question], env=plain, text=True).strip()
    libraries = (torch / "lib" / "libtorch_cpu.so").resolve().parent
    unfinished = library.with_suffix(".part")
    command = [
        *(compiler, "-std=c++20", "-O0", "-DNDEBUG", "-w", "-fPIC", "-shared"),
        *(f"-DRELEASE={release}", f"-D_GLIBCXX_USE_CXX11_ABI={abi}"),
        *(f"-I{torch}/include", f"-I{sys.prefix}/include"),  # conda keeps some headers in the second
        *(_SOURCES / "shim.cpp", "-o", unfinished),
        "-Wl,-soname,libcuda.so.1",  # so that code that opens the driver gets the shim
        *(f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-ltorch_cpu", "-lc10"),
    ]
    subprocess.run(command, check=True)
    unfinished.rename(library)
