"""The errors that instep raises on purpose. Each message gives the cause and the repair."""

import concurrent.futures

ITERATION = (
    "An instep.function is traced once, so it would take these batches once and reuse them at every call. Pass it a "
    "batch, or use instep.function(step, steps=n): called with an iterator, that gives `step` n batches in turn."
)


class InputError(ValueError):
    """A setting, a file or a dataset cannot be used as given. The command line exits 2."""


class BucketError(InputError):
    """A bucket is missing, refuses the credentials, or has not answered for long. No object is thereby missing."""


class NoRoomError(InputError):
    """A disk is full. An elastic job waits for room."""


class UnevenError(InputError):
    """The options do not fit this number of devices. An elastic job tries fewer workers."""


class OutOfRangeError(StopIteration):
    """`get_next` was called on an iterator that has ended."""


class ClusterError(RuntimeError):
    """The workers of a job cannot go on together. The command line exits 1."""


class PeerError(ClusterError):
    """Another worker failed, so this one stops too. The cause is that worker's error."""


class Corrupted(ClusterError):
    """The workers' copies of the state differ, though all have taken the same steps."""


class UnavailableError(ClusterError):
    """A parameter server was lost, and the variables' latest values with it."""


class CancelledError(concurrent.futures.CancelledError):
    """A scheduled function did not run, because an earlier one had failed."""


class Preempted(SystemExit):
    """SIGTERM asked the job to stop, and it has saved a checkpoint. The process exits 143."""

    CODE = 143

    def __init__(self, step: int, directory: object) -> None:
        super().__init__(self.CODE)
        self.step, self.directory = step, directory

    def __str__(self) -> str:
        if self.directory is None:
            return f"stopped on SIGTERM at step {self.step}. To keep such work, give a --job-dir that all hosts share."
        return f"stopped on SIGTERM, and saved step {self.step} in {self.directory}. Run it again to resume."


class HandedOver(SystemExit):
    """The launcher is about to start other workers, which go on from the state that these have left."""
