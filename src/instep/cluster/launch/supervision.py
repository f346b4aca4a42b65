"""The launcher's flags that say what follows a failure. Those of the host that leads count."""

import math
from dataclasses import dataclass

from instep.base.errors import InputError


@dataclass(frozen=True)
class Supervision:
    max_restarts: int | None = None
    stall_timeout: float = 1800.0  # 0 is never
    min_workers: int | None = None
    max_workers: int | None = None
    join_timeout: float = 120.0
    host_timeout: float = 15.0
    snapshot_every: int | None = None  # 0 is never
    job_dir: str | None = None

    def __post_init__(self) -> None:
        if not (self.stall_timeout == 0 or 1 <= self.stall_timeout < math.inf):
            raise InputError(f"--stall-timeout is {self.stall_timeout:g}. Give 1 second or more, or 0 for never.")
        if not 1 <= self.host_timeout < math.inf:
            raise InputError(f"--host-timeout is {self.host_timeout:g}. Give 1 second or more.")
        if self.least > self.most:
            raise InputError(
                f"--min-workers is {self.least}, and --max-workers is {self.max_workers}. Give at least as many there."
            )
        if self.snapshot_every and not self.may_restart:
            raise InputError(
                "--snapshot-every is for a job that outlives a failure. Add --max-workers or --max-restarts."
            )
        if self.job_dir is not None and not (self.job_dir and self.is_elastic):
            raise InputError(
                "--job-dir takes a folder, and is for an elastic job. Give --min-workers or --max-workers."
            )

    @property
    def is_elastic(self) -> bool:
        """Whether the number of workers may change."""
        return bool(self.min_workers or self.max_workers)

    @property
    def least(self) -> int:
        return self.min_workers or 1

    @property
    def most(self) -> float:
        return self.max_workers or math.inf

    @property
    def restarts(self) -> float:
        """How often a worker that has failed is replaced."""
        return (math.inf if self.max_workers else 0) if self.max_restarts is None else self.max_restarts

    @property
    def may_restart(self) -> bool:
        return bool(self.restarts or self.is_elastic)
