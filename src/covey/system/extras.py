"""Loads the libraries that come only with an extra."""

import os
from importlib import import_module
from importlib.util import find_spec

from covey.model.errors import InputError

_BLAS_THREADS = "OPENBLAS_NUM_THREADS"
_is_own_process = False


def require_extra(extra: str, *modules: str) -> None:
    """Raises InputError, which names the extra to install, if one of the modules is missing."""
    if missing := [module for module in modules if not find_spec(module)]:
        raise InputError(f"this needs {' and '.join(missing)}; run: pip install 'covey[{extra}]'")


def silence_libraries() -> None:
    """Turns logging off in one of covey's own processes. Dask logs at length what covey reports itself."""
    import logging

    global _is_own_process
    _is_own_process = True
    if not os.environ.get("COVEY_DEBUG"):
        logging.disable(logging.CRITICAL)


def load_dask() -> None:
    """Imports Dask, and with it NumPy, whose OpenBLAS starts a thread for each core and ends the process if it cannot.

    covey's own processes need none of them. A calling program may, and so may tasks.
    """
    if not _is_own_process or _BLAS_THREADS in os.environ:
        import_module("distributed")
        return
    os.environ[_BLAS_THREADS] = "1"
    try:
        import_module("distributed")
    finally:
        del os.environ[_BLAS_THREADS]
