"""How a run tells its user what is going on. Only rank 0's listener hears anything."""

from collections.abc import Mapping
from typing import Any

from samestep.run.spec import RunSpec


class Listener:
    """Ignores everything."""

    def started(self, spec: RunSpec, step: int) -> None:
        """Training is about to go on from `step`."""

    def stepped(self, row: Mapping[str, Any]) -> None:
        """A row has been added to metrics.jsonl."""

    def warn(self, text: str) -> None:
        pass

    def close(self) -> None:
        pass
