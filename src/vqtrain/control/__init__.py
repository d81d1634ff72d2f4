"""A policy at work: what a robot imports."""
