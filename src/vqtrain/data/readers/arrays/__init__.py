"""Formats that are named arrays and little else. Each lays them out as an `Archive`, which is then read alike."""
