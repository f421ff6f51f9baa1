"""Measures a side of DALI, in whose own environment only the image recipes can be imported."""

from benchmarks import side
from benchmarks.workloads.recipes import WORKLOADS

if __name__ == "__main__":
    side.main({each.name: each for each in WORKLOADS})
