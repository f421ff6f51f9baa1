"""Files of records that all have one size, such as CIFAR's. The state is the next record's number."""

from typing import Any

import numpy as np

from infeed.block.block import Block
from infeed.block.columns import Ragged
from infeed.block.memory import HOST
from infeed.block.positions import State
from infeed.block.spec import Spec, TensorSpec
from infeed.block.structure import LEAF
from infeed.formats.common.buffering import ReadBuffer
from infeed.formats.common.source import FileSource
from infeed.io.opening import compression_of, open_file
from infeed.plan import sizing
from infeed.plan.context import Context
from infeed.plan.node import SpecOf, counted
from infeed.plan.stream import Stream


class FixedLengthFile(FileSource):
    kind = "FixedLengthRecordDataset"

    record_bytes: int
    header_bytes: int = 0
    footer_bytes: int = 0
    compression: str | None = None
    buffer_size: int | None = None

    def arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) or None for name in ("record_bytes", "header_bytes", "footer_bytes")}

    def spec(self, of: SpecOf) -> Spec:
        return TensorSpec((), bytes)

    def records(self, context: Context, state: State) -> Stream:
        record, size, footer = state or 0, self.record_bytes, self.footer_bytes
        # The header is read rather than skipped, to notice a file that ends inside it.
        offset, header = (self.header_bytes + record * size, 0) if record else (0, self.header_bytes)
        read = max(min(sizing.READ_BYTES, size * sizing.BLOCK_ROWS), self.buffer_size or 0, size)
        with open_file(self.file, compression_of(self.file.path, self.compression), offset) as source:
            reader = ReadBuffer(source, offset, read, read)
            while True:
                filled, error = reader.read_into(data := HOST.empty(len(reader.left) + header + read))
                if count := max(len(filled) - header - footer, 0) // size:
                    starts, shapes = header + np.arange(count) * size, np.full((count, 1), size)
                    column = Ragged.within(data, starts, shapes, is_bytes=True)
                    yield counted(Block(LEAF, [column], self.origins(context, record, count)), record)
                    reader.consume(header + count * size)
                    record, header = record + count, 0
                if error:
                    raise self.located(error, record)
                if len(filled) < len(data):
                    break
        if len(reader.left) != header + footer:
            problem = f"its size does not fit a header, a footer and whole records of {size} bytes"
            raise self.damage(problem, record)
