"""The libraries that come only with an extra."""

from importlib.util import find_spec

from covey.model.errors import InputError


def require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if not find_spec(module)]:
        raise InputError(f"this needs {' and '.join(missing)}; in covey's clone, run: pip install '.[{extra}]'")
