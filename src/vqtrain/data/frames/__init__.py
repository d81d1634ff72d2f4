"""Decoding camera frames once, and keeping them behind one `FrameStore`."""
