"""tf.data's classes for files."""

from collections.abc import Callable
from typing import Any

from instep.data.dataset import Dataset, passes_of
from instep.data.files import sources
from instep.data.pipeline import Pipeline


class _OfFiles(Dataset):
    _open: Callable[[Any, str | None], Pipeline]

    def __init__(self, filenames: Any, compression_type: str | None = None, *, num_parallel_reads: int | None = None):
        opened = type(self)._open
        if num_parallel_reads is None and not isinstance(filenames, Dataset):
            super().__init__(opened(filenames, compression_type))
            return
        if not isinstance(filenames, Dataset):
            opened(filenames, compression_type)  # for its errors
            filenames = Dataset.from_tensor_slices(sources.names_in(filenames))
        cycle_length = 1 if num_parallel_reads is None else num_parallel_reads
        files = filenames.interleave(lambda name: Dataset(opened(name, compression_type)), cycle_length)
        super().__init__(passes_of(files).pipeline)


class TextLineDataset(_OfFiles):
    """Each line of UTF-8 files, as a `str` without its end.

    Args:
        filenames: A path, a list of them, or a dataset of them.
        compression_type: "GZIP", or "" for none. By default a name that ends in .gz tells.
        num_parallel_reads: Take the lines of so many files in turn.
    """

    _open = staticmethod(sources.lines_of)


class TFRecordDataset(_OfFiles):
    """Each record of TFRecord files, as `bytes`, with its checksums tested. The arguments are `TextLineDataset`'s."""

    _open = staticmethod(sources.records_of)
