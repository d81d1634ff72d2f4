"""A small task that needs no download, and its scripted demonstrations."""
