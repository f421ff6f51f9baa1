"""What real ranks do in `test_shards_on_ranks.py`."""

import itertools
import json

import corpus

import infeed


def _steps(loader, count=None):
    return [corpus.rows_of(step) for step in itertools.islice(loader, count)]


def save_with_torch(folder):
    import torch.distributed.checkpoint as checkpoint

    calls, found = [], []
    loader = infeed.distribute(corpus.build(folder, calls), "cpu")
    for number, step in enumerate(loader):
        found.append(corpus.rows_of(step))
        if number == 19:
            checkpoint.save({"loader": loader}, checkpoint_id=folder / "checkpoint")
    return found, len(calls)


def resume_with_torch(folder):
    import torch
    import torch.distributed.checkpoint as checkpoint

    loader = infeed.distribute(corpus.build(folder), "cpu")
    checkpoint.load({"loader": loader}, checkpoint_id=folder / "checkpoint")
    if torch.distributed.get_rank() == 0:
        (folder / "state.json").write_text(json.dumps(loader.state_dict()))
    return _steps(loader)


def resume_with_jax(folder):
    import jax
    import numpy as np
    from jax.experimental import multihost_utils
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    by_row = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))
    loader = infeed.distribute(corpus.build(folder), by_row)
    loader.load_state_dict(json.loads((folder / "state.json").read_text()))
    steps = (multihost_utils.process_allgather((step.batch, step.mask), tiled=True) for step in loader)
    return [corpus.rows_of(infeed.Step(batch, mask, 0)) for batch, mask in steps]
