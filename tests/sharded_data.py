"""Datasets of the numbers below 60, in files of awkward sizes."""

import numpy as np

import infeed
from infeed import AutoShardPolicy, Dataset, DistributeOptions, Options

ROWS = 60
CUTS = {"even": range(5, 60, 5), "one": [], "unequal": [48, 50, 51, 55], "empty": [10, 10, 25, 40, 50]}
CASES = [*CUTS, "filtered", "shuffled"]


def write_files(folder):
    for name, cuts in CUTS.items():
        for index, part in enumerate(np.split(np.arange(ROWS), cuts)):
            (folder / f"{name}-{index:02}.txt").write_text("".join(f"{number:02}\n" for number in part))
    return folder


def kept(case, number):
    """The filter leaves little of some files and all of others."""
    return case != "filtered" or number < 16 or number % 5 == 0


def under(policy, dataset):
    return dataset.with_options(
        Options(distribute=DistributeOptions(auto_shard_policy=AutoShardPolicy[policy]))
    )


def numbers(folder, case, policy, batch=7):
    files = Dataset.list_files(folder / f"{case if case in CUTS else 'even'}-*", shuffle=case == "shuffled")
    rows = files.interleave(infeed.TextLineDataset, 2, 1, 2).map(int).filter(lambda number: kept(case, number))
    return under(policy, (rows.shuffle(9) if case == "shuffled" else rows).batch(batch))
