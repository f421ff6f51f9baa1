import gzip

import numpy as np
import pytest
from faulty_server import Server
from helpers import assert_resumes_everywhere, outcomes
from sample_files import INDEXABLE, RECORDS, TABLES, altered, tfrecord, written
from test_tfds import numbered

import infeed
from infeed.block.origins import KEY
from infeed.dataset.dataset import derived
from infeed.execution.execution import evaluate
from infeed.formats.tfds.reader import PieceRecords
from infeed.io.paths import find_files
from infeed.io.remote import listing

FILES = INDEXABLE | TABLES


def rows_of(pieces):
    return [row for piece in pieces for row in outcomes(iter(derived(piece)))]


def keys_of(piece):
    def read(context):
        return [key for block in context.open(piece) for key in block.origins[:, KEY].tolist()]

    return evaluate(derived(piece).pipeline, read)


@pytest.mark.parametrize("name", FILES)
def test_pieces_give_the_files_rows_in_order(name, tmp_path):
    whole = FILES[name](tmp_path / "file").plan
    expected = rows_of([whole])
    for count in (1, 2, 7, 40):
        pieces = whole.pieces(count)
        assert min(count, whole.file.size, 2) <= len(pieces) <= count
        assert rows_of(pieces) == expected
        assert sum(piece.nbytes for piece in pieces) == pytest.approx(whole.nbytes, abs=count)
    assert len({key for piece in pieces for key in keys_of(piece)}) == len(expected)
    assert rows_of(part for piece in whole.pieces(2) for part in piece.pieces(3)) == expected


@pytest.mark.parametrize("name", ["text", "JSON Lines", "TFRecord", "tar", "CSV", "Parquet"])
def test_pieces_are_even_and_resume(name, tmp_path):
    whole = FILES[name](tmp_path / "file").plan
    for piece in whole.pieces(3):
        assert len(rows_of([piece])) <= 0.7 * len(rows_of([whole]))
        assert_resumes_everywhere(lambda piece=piece: derived(piece))


def test_what_cannot_seek_is_one_piece(tmp_path):
    for dataset in (
        infeed.TextLineDataset(written(tmp_path / "a.gz", gzip.compress(b"a\nb\n"))),
        infeed.TextLineDataset(written(tmp_path / "a.txt", "a\nb\n".encode("utf-16")), "utf-16"),
        infeed.TFRecordDataset(tfrecord(tmp_path / "b.gz", RECORDS)),
    ):
        assert dataset.plan.pieces(4) == [dataset.plan]


@pytest.mark.parametrize("read", [infeed.TextLineDataset, infeed.JsonlDataset, infeed.CsvDataset])
def test_an_error_says_from_where_its_line_counts(read, tmp_path):
    path = written(tmp_path / "file", b"{}\n" * 12 + b"\xff\n" + b"{}\n" * 7)
    with pytest.raises(infeed.DataLossError, match=r"line 3 .* from byte offset 30\b"):
        list(derived(read(path).plan.pieces(2)[1]))


@pytest.mark.parametrize("read", [infeed.TextLineDataset, infeed.JsonlDataset])
def test_a_piece_that_the_file_has_lost_is_an_error(read, tmp_path):
    last = read(written(tmp_path / "file", b"{}\n" * 20)).plan.pieces(2)[1]
    written(tmp_path / "file", b"{}\n" * 10)
    with pytest.raises(infeed.DataLossError, match="shrank from 60 to 30 bytes"):
        list(derived(last))


@pytest.mark.parametrize("cut", [0, 3, 100])
def test_parts_of_a_prepared_file(cut, tmp_path):
    path = altered(next(numbered(tmp_path, [12]).glob("*tfrecord*")), lambda data: data[: len(data) - cut])
    for rows in (range(12), range(2, 9), range(10, 12)):
        whole = PieceRecords(file=find_files(path)[0], rows=rows, length=12)
        for count in (2, 5, 12):
            assert len(whole.pieces(count)) > 1
            assert rows_of(whole.pieces(count)) == rows_of([whole])


def test_a_remote_piece_fetches_only_its_own_bytes():
    listing._REMEMBERED.clear()
    lines = [f"{number:099}" for number in range(4000)]
    with Server() as server:
        whole = infeed.TextLineDataset(server.put("a.txt", "\n".join(lines).encode())).plan
        server.requests.clear()
        assert rows_of(whole.pieces(8)[3:4]) == lines[1500:2000]
        assert np.sum([request.stop - request.start for request in server.requests]) < 1.1 * whole.nbytes / 8
        server.ranges = False
        serial = infeed.TextLineDataset(server.put("b.txt", b"a\nb\n")).plan
        assert serial.pieces(2) == [serial]
