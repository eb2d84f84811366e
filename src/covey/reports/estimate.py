"""The former home of a name."""

from covey.reports.live import Estimate as Estimate
