"""Loads the libraries that come only with an extra."""

import os
from importlib import import_module
from importlib.util import find_spec

from covey.model.errors import InputError

_BLAS_THREADS = "OPENBLAS_NUM_THREADS"
_QUIET_DASK = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "5s",
}
"""Settings that stop Dask from sampling itself a hundred times a second, for a dashboard that covey does not serve."""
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
    limits_threads = _is_own_process and _BLAS_THREADS not in os.environ
    if limits_threads:
        os.environ[_BLAS_THREADS] = "1"
    try:
        import_module("distributed")
    finally:
        if limits_threads:
            del os.environ[_BLAS_THREADS]
    if _is_own_process:
        import_module("dask.config").set(_QUIET_DASK)
