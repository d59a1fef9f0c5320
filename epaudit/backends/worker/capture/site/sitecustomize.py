"""Python runs this at start-up, as its folder is on PYTHONPATH. It hands on to the one it hides."""

import importlib.machinery
import importlib.util
import os
import sys
from contextlib import suppress
from os.path import abspath, dirname, join


def _start() -> None:
    # Not pathlib, nor anything else that the application might not have imported.
    here = dirname(abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if abspath(entry) != here]
    with suppress(Exception):
        spec = importlib.util.spec_from_file_location(
            "_epaudit", join(dirname(dirname(here)), "__init__.py")
        )
        assert spec
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        importlib.import_module("_epaudit.capture.imports").start(os.environ)
    if importlib.machinery.PathFinder.find_spec(__name__):
        del sys.modules[__name__]
        importlib.import_module(__name__)


_start()
