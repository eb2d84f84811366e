"""Fills shell scripts with awkward values."""

import os

from covey.suite.place import Place
from covey.suite.template import PlaceholderScope

NASTY = ["a b", "$x", "q'", "é", '"', "*", "`touch pwned`", "$(touch pwned)", "; touch pwned", "\\", "-n", "", "a\nb"]
NASTY += ["{v}", "#", "~", "EOF", "a=b", "if", "  ", "%s", "\x1b[1m", "\udcff"]


def filled(script, *words):
    """Returns the script with these words for each {v}."""
    command = PlaceholderScope(["v"]).runnable(script, Place())
    _, filled_script = command.fill(lambda placeholder: placeholder.check([*map(os.fsencode, words)]))
    return filled_script
