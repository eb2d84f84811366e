"""Fills shell scripts with awkward values."""

import os

from covey.suite.place import Place
from covey.suite.template import PlaceholderScope

NASTY = ["a b", "$x", "q'", "é", '"', "*", "`touch pwned`", "$(touch pwned)", "; touch pwned", "\\", "-n", "", "a\nb"]
NASTY += ["{v}", "#", "~", "EOF", "a=b", "if", "  ", "%s", "\x1b[1m", "\udcff"]


def filled(script, *words):
    return PlaceholderScope(["v"]).runnable(script, Place()).fill(lambda ref: ref.check([*map(os.fsencode, words)]))[1]
