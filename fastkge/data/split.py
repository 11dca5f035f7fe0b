"""Split triples into train, valid and test, the same way on every machine."""

import logging
import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from fastkge.data.graph import Graph, Triples
from fastkge.errors import UserError

logger = logging.getLogger(__name__)

DEFAULT_SPLIT = (0.8, 0.1, 0.1)


def check_split(split: Sequence[float], seed: int) -> None:
    """Refuse shares and seeds that `split_graph` cannot use."""
    try:
        train, valid, test = split
        usable = train > 0 and valid >= 0 and test >= 0 and math.isclose(sum(split), 1, abs_tol=1e-6)
    except (TypeError, ValueError):
        usable = False
    if not usable:
        raise UserError(
            f"--split takes the shares of train, valid and test, such as 0.8,0.1,0.1: three numbers that "
            f"add up to 1, with train above 0 and none below. Got {split!r}."
        )
    if not isinstance(seed, int | np.integer) or not 0 <= int(seed) < 2**64:
        raise UserError(f"--split-seed must be a whole number from 0 to 2^64 − 1. Got {seed!r}.")


def split_graph(graph: Graph, split: Sequence[float], seed: int) -> Graph:
    """Move triples from `graph.train` to valid and test, keeping each split in the given row order.

    Each triple draws a lot, a hash of the seed and its ids, so that duplicates stay together and the order
    of rows does not matter. Every entity and relation keeps its lowest lot in train. Of the other triples,
    those with the highest lots go to test, and the next to valid.
    """
    triples = graph.train
    lots = _lots(triples, int(seed))
    heads, relations, tails = triples.T
    free = np.ones(len(triples), bool)
    for count, columns in ((len(graph.entities), (heads, tails)), (len(graph.relations), (relations,))):
        lowest = np.full(count, 2**64 - 1, np.uint64)
        for ids in columns:
            np.minimum.at(lowest, ids, lots)
        for ids in columns:
            free &= lots > lowest[ids]

    _, valid_share, test_share = split
    asked = round(len(triples) * (valid_share + test_share))
    held = _highest(lots, free, asked)
    test_count = round(int(held.sum()) * test_share / (valid_share + test_share)) if asked else 0
    test = _highest(lots, held, test_count)
    result = Graph(graph.entities, graph.relations, triples[~held], triples[held & ~test], triples[test])

    sizes = [len(result.train), len(result.valid), len(result.test)]
    if free.sum() < asked or any(
        abs(size - share * len(triples)) > 1 + 0.01 * len(triples) or (share > 0 and size == 0)
        for size, share in zip(sizes, split, strict=True)
    ):
        logger.warning(
            "The graph is too small or sparse for --split %s: train keeps a triple of every entity and "
            "relation, and duplicates stay together. It has %d train, %d valid and %d test triples.",
            ",".join(f"{share:g}" for share in split),
            *sizes,
        )
    return result


def _lots(triples: Triples, seed: int) -> npt.NDArray[np.uint64]:
    """SplitMix64's mixing function, chained over the seed and the three ids."""
    state = np.full(len(triples), seed, np.uint64)
    for ids in (np.int32(0), *triples.T):
        state += ids.astype(np.uint64)
        state += np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            state ^= state >> np.uint64(shift)
            state *= np.uint64(factor)
        state ^= state >> np.uint64(31)
    return state


def _highest(lots: npt.NDArray[np.uint64], among: npt.NDArray[np.bool_], count: int) -> npt.NDArray[np.bool_]:
    """A mask of the `count` highest lots within `among`, and of any that tie with the last of them."""
    pool = lots[among]
    count = min(count, len(pool))
    if count == 0:
        return np.zeros_like(among)
    pool.partition(-count)
    chosen: npt.NDArray[np.bool_] = among & (lots >= pool[-count])
    return chosen
