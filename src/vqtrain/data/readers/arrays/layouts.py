"""Corrects the layouts of some HDF5 writers, so that each timestep's observation comes before its action."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from vqtrain.data.findings import Findings
from vqtrain.data.readers.arrays.archive import Column

Columns = dict[str, Column]
_ROBOTWIN_PARTS = [f"joint_action/{side}_{part}" for side in ("left", "right") for part in ("arm", "gripper")]


def _cut(column: Column, start: int, n_rows: int) -> Column:
    def read(rows: slice) -> Any:
        return column.read(slice(rows.start + start, rows.stop + start))

    return replace(column, shape=(n_rows, *column.shape[1:]), read=read, address=f"{column.address}+{start}")


def _side_by_side(columns: list[Column], rows: slice) -> Any:
    parts = [column.read(rows) for column in columns]
    return np.hstack([part.reshape(len(part), -1) for part in parts])


def aligned(columns: Columns, is_libero: bool, findings: Findings) -> Columns:
    if "joint_action/vector" in columns or all(name in columns for name in _ROBOTWIN_PARTS):
        return _robotwin(columns, findings)
    if not (actions := columns.get("actions") or columns.get("action")):
        return columns
    n_rows = actions.shape[0]
    if is_libero and n_rows > 1:
        findings.note("LIBERO stores each observation after its action, so each is paired with the next action.")
        return {
            name: _cut(column, column is actions, n_rows - 1) if column.shape[0] == n_rows else column
            for name, column in columns.items()
        }
    observed = [column for name, column in columns.items() if name == "obs" or name.startswith("obs/")]
    if observed and all(column.shape[0] == n_rows + 1 for column in observed):
        findings.note("There is one more observation than actions, as in ManiSkill data. The last one is left out.")
        return {
            name: _cut(column, 0, n_rows) if column.shape[0] == n_rows + 1 else column
            for name, column in columns.items()
        }
    return columns


def _robotwin(columns: Columns, findings: Findings) -> Columns:
    findings.note(
        "RoboTwin's joint_action holds the positions of both arms. It is used as the state, and its next timestep as "
        "the action."
    )
    parts = [
        columns[name] for name in (["joint_action/vector"] if "joint_action/vector" in columns else _ROBOTWIN_PARTS)
    ]
    shape = (parts[0].shape[0], sum(int(np.prod(part.shape[1:])) for part in parts))
    joints = replace(parts[0], shape=shape, read=functools.partial(_side_by_side, parts))
    cut = {
        name: _cut(column, 0, shape[0] - 1) if column.shape[0] == shape[0] else column
        for name, column in columns.items()
    }
    return {"state": _cut(joints, 0, shape[0] - 1), "action": _cut(joints, 1, shape[0] - 1)} | cut
