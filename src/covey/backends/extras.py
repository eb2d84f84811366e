"""The libraries that come only with an extra."""

import os
from importlib.util import find_spec

from covey.model.errors import InputError


def require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if not find_spec(module)]:
        raise InputError(f"this needs {' and '.join(missing)}; run: pip install 'covey[{extra}]'")


def silence_libraries() -> None:
    """Dask logs each loss at length; covey says what matters of it."""
    import logging

    if not os.environ.get("COVEY_DEBUG"):
        logging.disable(logging.CRITICAL)
