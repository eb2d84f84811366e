"""The former home of two names."""

from covey.reports.diff import Side as Side, ValueSide as ValueSide
