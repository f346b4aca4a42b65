"""tf.data's classes for files."""

from collections.abc import Callable
from typing import Any

from instep.base.checks import whole_number
from instep.data.dataset import Dataset, passes_of
from instep.data.files import sources
from instep.data.pipeline import Pipeline


class _OfFiles(Dataset):
    _open: Callable[[Any, str | None, int | None], Pipeline]

    def __init__(
        self,
        filenames: Any,
        compression_type: str | None = None,
        buffer_size: int | None = None,
        num_parallel_reads: int | None = None,
    ) -> None:
        opened, most = type(self)._open, buffer_size and whole_number("buffer_size", buffer_size, 0)
        if num_parallel_reads is None and not isinstance(filenames, Dataset):
            super().__init__(opened(filenames, compression_type, most))
            return
        if not isinstance(filenames, Dataset):
            opened(filenames, compression_type, most)  # for its errors
            filenames = Dataset.from_tensor_slices(sources.names_in(filenames))
        cycle_length = 1 if num_parallel_reads is None else num_parallel_reads
        files = filenames.interleave(lambda name: Dataset(opened(name, compression_type, most)), cycle_length)
        super().__init__(passes_of(files).pipeline)


class TextLineDataset(_OfFiles):
    """Each line of UTF-8 files, as a `str` without its end.

    Args:
        filenames: A path, a list of them, or a dataset of them.
        compression_type: "GZIP", or "" for none. By default a name that ends in .gz tells.
        buffer_size: The bytes to read at a time, if fewer than 2 MiB.
        num_parallel_reads: Take the lines of so many files in turn.
    """

    _open = staticmethod(sources.lines_of)


class TFRecordDataset(_OfFiles):
    """Each record of TFRecord files, as `bytes`, with its checksums tested. The arguments are `TextLineDataset`'s."""

    _open = staticmethod(sources.records_of)
