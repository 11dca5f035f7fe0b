"""A graph's sizes, and the flaws in it that bend a model's metrics."""

import unicodedata
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow.compute as pc

from fastkge.data.graph import Graph
from fastkge.data.labels import Labels


@dataclass(frozen=True)
class Summary:
    entities: int
    relations: int
    train: int
    valid: int
    test: int
    duplicates: int  # rows that repeat an earlier row of their own split
    valid_in_train: int
    test_in_train: int
    unseen_entities: int  # entities that no train triple names
    valid_with_unseen: int  # triples that name such an entity
    test_with_unseen: int
    unseen_relations: int
    lookalike_labels: int  # labels that differ from another only in Unicode form or in the spaces around them
    multiline_labels: int

    def notes(self) -> list[str]:
        """One sentence for each flaw that the graph has."""
        notes = [
            (self.duplicates, f"Duplicate triples within a split: {self.duplicates:,}. They are kept."),
            (
                self.valid_in_train + self.test_in_train,
                f"Triples that also stand in train: {self.valid_in_train:,} of valid and "
                f"{self.test_in_train:,} of test. They flatter the metrics.",
            ),
            (
                self.unseen_entities,
                f"Entities that train lacks: {self.unseen_entities:,}, named by {self.valid_with_unseen:,} "
                f"valid and {self.test_with_unseen:,} test triples. Those triples count in the metrics.",
            ),
            (self.unseen_relations, f"Relations that train lacks: {self.unseen_relations:,}."),
            (
                self.lookalike_labels,
                f"Labels that differ from another only in Unicode form or outer spaces: "
                f"{self.lookalike_labels:,}. They are kept apart.",
            ),
            (
                self.multiline_labels,
                f"Labels with a line break: {self.multiline_labels:,}. Stray quotes in a CSV can cause that.",
            ),
            (not self.valid, "There are no valid triples."),
            (not self.test, "There are no test triples."),
        ]
        return [note for applies, note in notes if applies]


def summarize(graph: Graph) -> Summary:
    """Count the graph's labels, triples and flaws. Nothing is removed from it."""
    keys = train, valid, test = _sorted_keys(graph)
    vocabularies = (graph.entities, graph.relations)
    unseen = np.ones(len(graph.entities), bool)
    unseen[graph.train[:, 0]] = unseen[graph.train[:, 2]] = False

    def in_train(held_out: npt.NDArray[np.int64]) -> int:
        return int((train.searchsorted(held_out, "right") > train.searchsorted(held_out, "left")).sum())

    return Summary(
        entities=len(graph.entities),
        relations=len(graph.relations),
        train=len(train),
        valid=len(valid),
        test=len(test),
        duplicates=sum(int((split[1:] == split[:-1]).sum()) for split in keys),
        valid_in_train=in_train(valid),
        test_in_train=in_train(test),
        unseen_entities=int(unseen.sum()),
        valid_with_unseen=int(unseen[graph.valid[:, ::2]].any(1).sum()),
        test_with_unseen=int(unseen[graph.test[:, ::2]].any(1).sum()),
        unseen_relations=int((np.bincount(graph.train[:, 1], minlength=len(graph.relations)) == 0).sum()),
        lookalike_labels=sum(map(_lookalikes, vocabularies)),
        multiline_labels=sum(pc.match_substring(labels.array, "\n").true_count for labels in vocabularies),
    )


def _lookalikes(labels: Labels) -> int:
    padded = pc.not_equal(pc.utf8_trim_whitespace(labels.array), labels.array)
    unusual = labels.array.filter(pc.or_(padded, pc.invert(pc.string_is_ascii(labels.array)))).to_pylist()
    forms = [form for label in unusual if (form := unicodedata.normalize("NFKC", label).strip()) != label]
    return len(forms) - int((labels.ids(list(set(forms))) < 0).sum())


def _sorted_keys(graph: Graph) -> list[npt.NDArray[np.int64]]:
    """For each split, one number a triple, equal only for equal triples."""
    heads, relations, tails = np.concatenate([graph.train, graph.valid, graph.test]).T
    keys = heads.astype(np.int64) * len(graph.relations) + relations
    if len(graph.entities) ** 2 * len(graph.relations) >= 2**63:
        keys = np.unique(keys, return_inverse=True)[1]  # renumber the pairs, or the next line overflows
    keys = keys * len(graph.entities) + tails
    return [np.sort(split) for split in np.split(keys, np.cumsum([len(graph.train), len(graph.valid)]))]
