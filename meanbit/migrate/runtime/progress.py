"""Reporting how far each stage of a step has come."""

import time

from meanbit.migrate.reports import OnProgress, Progress


class Meter:
    """Reports one stage's progress."""

    def __init__(self, stage: str, total: int | None, progress: OnProgress) -> None:
        self.stage, self.total, self.progress = stage, total, progress
        self.done = 0
        self.started = time.monotonic()
        self.advance(0)

    def advance(self, rows: int) -> None:
        self.done += rows
        if self.progress is None:
            return
        left = None
        if self.total is not None and self.done:
            self.total = max(self.total, self.done)
            left = (time.monotonic() - self.started) * (self.total - self.done) / self.done
        self.progress(Progress(self.stage, self.done, self.total, left))

    def close(self) -> None:
        self.total = self.done
        self.advance(0)
