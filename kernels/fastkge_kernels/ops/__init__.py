"""An operation a folder: `api.py`, `reference.py`, and a module for each backend with code of its own."""
