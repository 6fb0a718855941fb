"""Python imports this as it starts, in each process that a rank of `fastoffload run` starts."""

import importlib.machinery
import importlib.util
import os
import sys

if os.environ.get("_FASTOFFLOAD_PREFIX") == sys.prefix:  # Another Python may not have the package.
    from fastoffload._cli.run.workers import start_worker

    start_worker()

# The one that this hides.
_others = [path for path in sys.path if path != os.path.dirname(__file__)]
if (_spec := importlib.machinery.PathFinder.find_spec("sitecustomize", _others)) and _spec.loader:
    _spec.loader.exec_module(importlib.util.module_from_spec(_spec))
