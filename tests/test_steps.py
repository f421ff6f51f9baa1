"""`Step` as a pytree, `Loader.gather` in one process, and the "short" tail."""

import numpy as np
import pytest

import infeed
from infeed import Dataset, Step

PAIRS = Dataset.range(3).map(lambda x: {"x": np.float32(x)}).batch(2)


def test_a_step_passes_through_jit_with_one_trace():
    jax, traces = pytest.importorskip("jax"), []

    @jax.jit
    def mean(step):
        traces.append(step)
        return step, (step.batch["x"] * step.mask).sum() / step.count

    steps, means = zip(*map(mean, infeed.distribute(PAIRS, jax.devices()[0])), strict=True)
    assert means == (0.5, 2) and len(traces) == 1
    assert isinstance(steps[1], Step) and steps[1].mask.tolist() == [True, False]
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.flatten_with_path(steps[0])[0]]
    assert paths == [".batch['x']", ".mask", ".count"]


def test_a_step_is_a_torch_pytree_and_moves():
    torch = pytest.importorskip("torch")
    step = next(iter(infeed.distribute(PAIRS, "cpu")))
    doubled = torch.utils._pytree.tree_map(lambda leaf: leaf * 2, step)
    assert (doubled.batch["x"].tolist(), doubled.count) == ([0, 2], 4)
    moved = step.to("meta", non_blocking=True)
    assert moved.batch["x"].is_meta and moved.mask.is_meta and moved.count == 2


def test_gather_leaves_out_the_filler_of_a_global_array():
    jax = pytest.importorskip("jax")
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    dataset = Dataset.range(13).map(lambda x: (x, str(x))).batch(8)
    loader = infeed.distribute(dataset, jax.NamedSharding(mesh, jax.P("data")))
    numbers, texts = zip(*(loader.gather(step.batch, step) for step in loader), strict=True)
    assert np.concatenate(numbers).tolist() == [*map(int, np.concatenate(texts))] == [*range(13)]


def test_gather_refuses_what_it_cannot_do():
    loader = infeed.distribute(PAIRS)
    with pytest.raises(ValueError, match=r"each of the step's 2 rows.*shape \(\)"):
        loader.gather(np.float32(1), next(iter(loader)))
    loader = infeed.distribute(PAIRS, num_workers=2, worker_index=0)
    with pytest.raises(ValueError, match="needs a process group"):
        loader.gather([1], next(iter(loader)))


def test_a_short_tail_is_never_empty():
    loader = infeed.distribute(Dataset.range(7).batch(6), devices=["numpy"] * 2, tail="short")
    found = [[(step.batch.tolist(), step.mask.tolist()) for step in steps] for steps in loader]
    assert found[1] == [([6], [True]), ([6], [False])]
    with pytest.raises(ValueError, match="without a mask"):
        loader.batches()
