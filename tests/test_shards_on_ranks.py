"""Logical shards on real ranks: a checkpoint of four torch ranks resumes three, and two JAX processes."""

import corpus
import ranks
from isolation import can_isolate


def launch(engine, size, folder, scenario):
    name = f"shard_scenarios:{scenario}"
    results = [each[name] for each in ranks.launch(engine, size, folder, [name])]
    assert not any(isinstance(result, str) for result in results), results
    return results


def test_a_checkpoint_resumes_other_clusters(tmp_path):
    steps, calls = zip(*launch("torch", 4, corpus.write(tmp_path), "save_with_torch"), strict=True)
    batches = corpus.joined(steps)
    assert corpus.ids_in(batches) == corpus.wanted() and max(calls) <= 1.25 / 4 * len(corpus.wanted())
    assert corpus.joined(launch("torch", 3, tmp_path, "resume_with_torch")) == batches[20:]
    if can_isolate():
        assert launch("jax", 2, tmp_path, "resume_with_jax") == [batches[20:]] * 2
