"""Formats that are mostly named arrays. Each is opened as an `Archive`, so that one reader handles them all."""
