"""A trained model with its graph, in memory and in a folder."""
