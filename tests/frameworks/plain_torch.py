import numpy as np
import torch
from sharded_data import under

import infeed
from frameworks.data import NUMBERS, rows


def gather(folder):
    dataset = under("DATA", rows("stream", folder).map(lambda x: (x, str(int(x)))).batch(4))
    for tail in "pad", "short", "ragged":
        loader, found = infeed.distribute(dataset, "cpu", tail=tail), []
        for step in loader:
            numbers, texts = step.batch
            values = {"tensor": numbers.bfloat16(), "others": (numbers.numpy(), texts, list(texts))}
            found.append(loader.gather(values, step))
        assert torch.cat([each["tensor"] for each in found]).tolist() == NUMBERS
        arrays, texts, lists = zip(*(each["others"] for each in found), strict=True)
        assert np.concatenate(arrays).tolist() == NUMBERS
        assert (
            np.concatenate(texts).tolist() == [text for each in lists for text in each] == [*map(str, NUMBERS)]
        )
    # Both ranks hold a part of one model, and so the same rows.
    twins = infeed.distribute(dataset, num_workers=1, worker_index=0)
    assert [row for step in twins for row in twins.gather(step.batch[0], step)] == NUMBERS
    several = infeed.distribute(dataset, devices=["numpy"] * 2)
    gathered = [several.gather([step.batch[0] for step in steps], steps) for steps in several]
    assert np.concatenate(gathered).tolist() == NUMBERS
