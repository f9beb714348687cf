"""Run someone's distributed script for a few steps, and compare its ranks and a single process.

`inside/` runs in the script's processes and writes a `record.Trace` for each. Everything else reads
those traces, and needs no torch.
"""

from samestep.check.launch import Launcher
from samestep.check.result import Report
from samestep.check.run import check

__all__ = ["Launcher", "Report", "check"]
