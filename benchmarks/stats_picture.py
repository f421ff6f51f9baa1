"""Remakes docs/stats.svg from a real run: `python -m benchmarks.stats_picture`."""

import io
import tempfile
import time
from pathlib import Path

import numpy as np
from rich.console import Console

import infeed

# Rich's own template would load a font from the web.
_SVG = """<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg">
<style>
.{unique_id}-matrix {{ font: {char_height}px/{line_height}px Menlo, Consolas, "DejaVu Sans Mono", monospace }}
.{unique_id}-title {{ font: bold 18px sans-serif }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})">{backgrounds}<g class="{unique_id}-matrix">{matrix}</g></g>
</svg>
"""


def write_files(folder: str) -> None:
    rng = np.random.default_rng(0)
    for number in range(8):
        with infeed.TFRecordWriter(f"{folder}/{number}.tfrecord") as writer:
            for length in rng.integers(20, 400, 4000):
                writer.write(infeed.encode_example({"tokens": rng.integers(0, 50_000, length)}))
            writer.write(b"not an Example")


def drop_repeats(row: dict) -> list[int]:
    return list(dict.fromkeys(int(token) for token in row["tokens"]))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_files(folder)
        dataset = (
            infeed.Dataset.list_files(f"{folder}/*.tfrecord", seed=0)
            .interleave(infeed.TFRecordDataset, cycle_length=4, num_parallel_calls=infeed.AUTOTUNE)
            .parse_example({"tokens": infeed.VarLenFeature("int64")})
            .ignore_errors(log_warning=False)
            .shuffle(1000, seed=0)
            .map(drop_repeats, name="drop repeats")
            .padded_batch(256)
        )
        iterator = iter(dataset)
        for _ in iterator:
            time.sleep(0.005)
    stats = iterator.stats()
    console = Console(record=True, file=io.StringIO(), width=max(map(len, str(stats).splitlines())) + 1)
    console.print(stats)
    picture = console.export_svg(title="iterator.stats()", code_format=_SVG, unique_id="stats")
    path = Path(__file__).parent.parent / "docs" / "stats.svg"
    path.parent.mkdir(exist_ok=True)
    path.write_text(picture, encoding="utf-8")
    print(stats)


if __name__ == "__main__":
    main()
