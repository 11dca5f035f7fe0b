"""Knowledge graphs: loading, splitting, summarising and storing them. Nothing here imports torch."""

from fastkge.data.graph import Graph
from fastkge.data.labels import Labels
from fastkge.data.load import KNOWN_GRAPHS, load_graph
from fastkge.data.reading import read_queries, read_table
from fastkge.data.store import GRAPH_FILES, graph_from_files, graph_to_files
from fastkge.data.summary import Summary, summarize

__all__ = [
    "GRAPH_FILES",
    "KNOWN_GRAPHS",
    "Graph",
    "Labels",
    "Summary",
    "graph_from_files",
    "graph_to_files",
    "load_graph",
    "read_queries",
    "read_table",
    "summarize",
]
