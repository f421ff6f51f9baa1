"""What the sweep covers. Each library's module spells the cases that it can do."""

from dataclasses import dataclass

from benchmarks.sweep.data import SIZES, Data


@dataclass(frozen=True)
class Case:
    part: str
    sizes: tuple[str, ...] = ("tiny", "x10", "1MB")
    # Tiny rows are this many times fewer, where each is a file, a picture or an archive member.
    fewer: int = 1
    # The warm-up epoch must run to its end.
    fills_cache: bool = False

    def shape(self, size):
        rows, width, batch = SIZES[size]
        return rows // self.fewer if size in ("tiny", "x10") else rows, width, batch

    def data(self, size, root, seed):
        return Data(root, seed, *self.shape(size))


def _cases(names, part, **options):
    return dict.fromkeys(names.split(), Case(part, **options))


CASES = (
    _cases("range", "sources", sizes=("tiny", "x10"))
    | _cases("list_files", "sources", sizes=("tiny", "x10"), fewer=50)
    | _cases("from_tensor_slices from_tensors from_generator from_iterable from_sequence", "sources")
    | _cases("TFRecordDataset TextLineDataset TfdsDataset", "files")
    # The "formats" suite has these on tiny rows.
    | _cases("ParquetDataset CsvDataset JsonlDataset", "files", sizes=("x10", "1MB"))
    | _cases("TarDataset", "files", sizes=("x10", "1MB"), fewer=10)
    | _cases("map map-parallel map-batched map-stateful random_map filter take_while ignore_errors", "maps")
    | _cases("parse_example parse_sequence_example", "batches")
    | _cases("decode_image", "batches", fewer=10)
    | _cases("batch-collate padded_batch bucket_by_sequence_length pack unbatch rebatch", "batches")
    | _cases("shuffle shuffle-full take skip repeat shard enumerate prefetch", "order")
    | _cases("flat_map interleave interleave-unordered zip concatenate sample_from_datasets", "joins")
    | _cases("cache cache-file", "joins", fewer=5, fills_cache=True)
    | _cases("window group_by_window ragged_batch batch_by_size split choose_from_datasets", "groups")
    | _cases("scan rejection_resample FixedLengthRecordDataset", "others")
    | _cases("unique counter random", "others", sizes=("tiny", "x10"))
)
PARTS = list(dict.fromkeys(case.part for case in CASES.values()))
# Each inner dataset of `flat_map` and `interleave` has a batch of rows.
CYCLE = 4
