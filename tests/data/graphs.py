"""Small graphs, and ways to write them and to read them back as labels."""

import csv
import io

from fastkge.data import load_graph

TRIPLES = [
    ("Ada Berg", "knows", "Leo"),
    ("Leo", "son_of", "Ada Berg"),
    ("Zoë", "knows", "007"),
    ("007", "knows", "Leo"),
    ("Leo", "knows", "Zoë"),
]
HEADER = ("head", "relation", "tail")


def labelled(graph, split="train"):
    return [(graph.entities[h], graph.relations[r], graph.entities[t]) for h, r, t in getattr(graph, split)]


def load_whole(source, **options):
    return load_graph(source, split=(1, 0, 0), **options)


def read_back(source, **options):
    return labelled(load_whole(source, **options))


def joined(rows, delimiter="\t", end="\n"):
    return "".join(delimiter.join(row) + end for row in rows)


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def write(folder, text, name="graph.txt"):
    path = folder / name
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path
