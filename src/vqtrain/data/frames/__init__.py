"""Decodes camera images once, and keeps them behind one `FrameStore`."""
