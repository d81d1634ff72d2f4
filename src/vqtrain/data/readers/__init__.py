"""One reader for each kind of source: files in, a `Recording` out."""
