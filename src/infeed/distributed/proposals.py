"""What each rank says about its next steps, and how two such proposals become one."""

from typing import Any, TypedDict

from infeed.distributed.shards import packed


class StepProposal(TypedDict, total=False):
    """`steps` has, for each step that is ready: real rows, a hash of their origins, and a hash of the shapes.

    `rank` is the rank that the hashes are from. `about` holds what must be equal everywhere, and `checksum`
    is summed. `first_rows` has a digest for each generator that has begun.
    With `error`, the rest means nothing.
    """

    rank: int
    steps: list[list[int]]
    about: dict[str, Any]
    first_rows: dict[str, str]
    checksum: int
    # Rank 0 asks for positions in the next round. The shards' are gathered, and the decision has them packed.
    wants_positions: bool
    positions: dict[str, Any]
    snapshot: str
    error: str


DATA_IN_MEMORY, INNER_ROWS = "data in memory", "inner rows"
_DIFFERENCES = {
    DATA_IN_MEMORY: "their data in memory differ: every rank must hold the same rows in the same order, so "
    "sort a listing of files, and seed whatever draws or splits the data",
    INNER_ROWS: "the function of an interleave or flat_map gives them other rows for one file, which they "
    "are to share. Sort any set that it reads and seed its generators, or pass policy='FILE'",
}
_DIFFERENT_ROWS = (
    "their rows differ: every worker must read the same data, and a generator, a filter or a stateful map "
    "must give the same rows on each"
)
_DIFFERENT_FIRST_ROWS = (
    "their generators or iterables begin with other rows. distribute divides the rows itself, so each rank "
    "must give all of them in one order: remove any sharding by rank, or use distribute_from_function"
)
_DIFFERENT_SHAPES = (
    "their batches differ in shape, and a JAX global array needs one: give padded_batch a size for every "
    "axis in padded_shapes"
)


def diverged(one: int, other: int, how: str) -> StepProposal:
    return {"error": f"rank {other} has diverged from rank {one}: {how}"}


def combine(ours: StepProposal, theirs: StepProposal) -> StepProposal:
    """The steps that both have ready and agree on, with their rows added up."""
    if "error" in ours or "error" in theirs:
        return ours if "error" in ours else theirs
    for topic, value in ours.get("about", {}).items():
        if (other := theirs["about"].get(topic)) != value:
            how = f"their {topic} differ ({other} against {value})"
            return diverged(ours["rank"], theirs["rank"], _DIFFERENCES.get(topic, how))
    first_rows = theirs.get("first_rows", {}) | ours.get("first_rows", {})
    if theirs.get("first_rows", {}).items() - first_rows.items():
        return diverged(ours["rank"], theirs["rank"], _DIFFERENT_FIRST_ROWS)
    steps: list[list[int]] = []
    for (count, *hashes), (more, *others) in zip(ours["steps"], theirs["steps"], strict=False):
        if hashes != others:
            if steps:
                break
            return diverged(
                ours["rank"], theirs["rank"], _DIFFERENT_ROWS if hashes[0] != others[0] else _DIFFERENT_SHAPES
            )
        steps.append([count + more, *hashes])
    positions = theirs.get("positions", {}) | ours.get("positions", {})
    checksum = ours.get("checksum", 0) + theirs.get("checksum", 0)
    return {**ours, "steps": steps, "first_rows": first_rows, "checksum": checksum, "positions": positions}


def concluded(proposal: StepProposal) -> StepProposal:
    """Return the decision, given the proposals of all the ranks."""
    if positions := proposal.pop("positions", None):
        proposal["snapshot"] = packed(positions)
    return proposal
