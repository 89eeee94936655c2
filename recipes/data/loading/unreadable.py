"""Count the unreadable images that a run skips."""

import logging
from collections.abc import Mapping

from ...errors import UserError

log = logging.getLogger(__name__)


class UnreadableTally:
    """Name each unreadable image once, and stop the run when over 1% of ``total`` images are."""

    def __init__(self, total: int = 0) -> None:
        self.total = total
        self.reasons: dict[str, str] = {}  # why each path was skipped, in the order found

    @property
    def allowed(self) -> int:
        return self.total // 100

    def add(self, reasons: Mapping[str, str]) -> None:
        for path, reason in reasons.items():
            if path in self.reasons:
                continue
            self.reasons[path] = reason
            log.warning("Skipping %s: %s.", path, reason)
            if len(self.reasons) > self.allowed:
                examples = "".join(f"  {path}: {why}\n" for path, why in list(self.reasons.items())[:3])
                raise UserError(
                    f"Over 1% of the images cannot be read: {len(self.reasons):,} of {self.total:,} so far, "
                    f"such as\n{examples}Replace or remove them."
                )
