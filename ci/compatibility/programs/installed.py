"""Prints the Python functions of an unpacked wheel, and the symbols that its libraries lead to.

installed.py FOLDER SYMBOL...
"""

import ctypes
import importlib
import inspect
import sys
from pathlib import Path

folder, symbols = Path(sys.argv[1]), sys.argv[2:]

for path in folder.glob("*.data/data/lib/*.so"):
    library = ctypes.CDLL(str(path))
    if all(hasattr(library, symbol) for symbol in symbols):
        print(f"dlsym finds every symbol in the wheel's {path.name}")

sys.path.insert(0, str(folder))
genever = importlib.import_module("genever")
for name in genever.__all__:
    parameters = inspect.signature(getattr(genever, name)).parameters.values()
    required = [it.name for it in parameters if it.default is it.empty]
    print(f"genever.{name} requires {required}")
    for it in parameters:
        if it.default is not it.empty:
            print(f"genever.{name} takes {it.name}={it.default!r}")
