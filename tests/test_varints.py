"""Packed integers decode alike with vector instructions and without."""

import pytest
from helpers import run_script

LISTS_OF_EVERY_WIDTH = """
import random, infeed
rng = random.Random(0)
widths = [[1], [7, 14], [7, 14, 21], [21], [28], [7, 28], [7] * 9 + [29], [14] * 20 + [63], [35, 56, 57]]
lists = [[rng.getrandbits(rng.choice(bits)) for _ in range(size)] for bits in widths * 20 for size in range(40)]
lists += [[1 << 27] * size + [-1] + [5] * size for size in range(40)] + [list(range(20_000))]
lists = list(filter(None, lists))
records = infeed.Dataset.from_tensor_slices([infeed.encode_example({"x": values}) for values in lists])
rows = records.parse_example({"x": infeed.VarLenFeature("int64")})
print([row["x"].tolist() for row in rows] == lists)
"""


@pytest.mark.parametrize("env", [{}, {"NUMBA_CPU_NAME": "generic"}], ids=["this CPU", "no vector instructions"])
def test_integers_of_every_width_at_every_offset(env):
    assert run_script(LISTS_OF_EVERY_WIDTH, env=env).strip() == "True"
