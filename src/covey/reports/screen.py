"""The former home of a name."""

from covey.reports.text import wants_colour as wants_colour
