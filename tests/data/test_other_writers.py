"""Files built to other programs' layouts, and a cache that follows their content."""

import io
import json
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from vqtrain.data.recording import Role

from support import arm, encoded, frame_numbers, frames_of, load, numbered_frame, write_dataset

N = 12
STEPS = np.arange(N + 1.0)[:, None] + [50, 60]
FRAMES = np.array([numbered_frame(n, (16, 16)) for n in range(N + 1)])


def write(name, arrays, **attributes):
    Path(name).parent.mkdir(exist_ok=True)
    with h5py.File(name, "w") as file:
        for key, values in arrays.items():
            file[key] = values
        file.get("data", file).attrs.update(attributes)
    return Path(name)


def under(group, arrays):
    return {f"{group}/{key}": values for key, values in arrays.items()}


def keys(dataset):
    return [vector.key.removeprefix("observation.") for vector in dataset.state_vectors + dataset.action_vectors]


def test_isaac_lab_gives_its_rate_and_no_leaked_or_privileged_input():
    seen = dict.fromkeys(["actions", "eef_pos", "object", "cube_positions", "datagen_info/target"], STEPS)
    arrays = under(
        "data/demo_0", {"actions": STEPS, "states/robot": STEPS} | under("obs", seen | {"table_cam": FRAMES})
    )
    file = write("isaac.hdf5", arrays, env_args=json.dumps({"sim_args": {"dt": 0.01, "decimation": 5}}))
    assert (load(file).fps, keys(load(file))) == (20, ["eef_pos", "action"])
    assert keys(load(file, camera_keys=[])) == ["eef_pos", "object", "action"]


def test_liberos_observation_is_paired_with_the_action_after_it():
    arrays = under("data/demo_0", {"actions": STEPS, "obs/joint_states": STEPS, "obs/agentview_rgb": FRAMES})
    dataset = load(write("libero.hdf5", arrays, macros_image_convention="opengl"), fps=20)
    np.testing.assert_array_equal(dataset.actions, dataset.state + 1)
    assert frame_numbers(frames_of(dataset)[0]) == list(range(N))


def test_maniskills_last_observation_is_left_out():
    seen = {"agent/qpos": STEPS, "agent/qvel": STEPS, "extra/tcp_pose": STEPS, "extra/obj_pose": STEPS}
    seen |= {"sensor_data/base_camera/rgb": FRAMES, "sensor_param/base_camera/intrinsic_cv": STEPS}
    dataset = load(write("trajectory.h5", under("traj_0", {"actions": STEPS[1:]} | under("obs", seen))), fps=20)
    np.testing.assert_array_equal(dataset.actions, dataset.state[:, :2] + 1)
    assert (keys(dataset), dataset.cameras[0].key) == (
        ["state", "extra.tcp_pose", "action"],
        "observation.images.base_camera",
    )


def test_robotwins_next_pose_is_its_action_and_its_colours_are_corrected():
    Image.new("RGB", (16, 16), (20, 20, 200)).save(jpeg := io.BytesIO(), "JPEG")
    parts = {
        f"{side}_{part}": STEPS[:, : 1 + (part == "arm")] for side in ("left", "right") for part in ("arm", "gripper")
    }
    arrays = under("joint_action", parts) | {"observation/head_camera/rgb": np.array([jpeg.getvalue()] * (N + 1))}
    dataset = load(write("episode0.hdf5", arrays), fps=30)
    np.testing.assert_array_equal(dataset.actions, dataset.state + 1)
    assert (dataset.actions.shape, frames_of(dataset)[0][0, 0, 0].argmax()) == ((N, 6), 0)


@pytest.mark.parametrize(("base", "actions"), [(STEPS, ["action", "base_action"]), (0 * STEPS, ["action"])])
def test_a_base_that_moves_is_part_of_the_action(base, actions):
    file = write("episode_0.hdf5", {"action": STEPS, "base_action": base, "observations/qpos": STEPS})
    assert keys(load(file, fps=50))[1:] == actions


def test_rows_that_were_never_written_are_not_imitated_and_lift_no_limit():
    padded = np.vstack([STEPS, np.zeros((5, 2))])
    dataset = load(write("episode_0.hdf5", {"action": padded, "observations/qpos": padded}), fps=50)
    assert dataset.roles.tolist() == [Role.DEMONSTRATION] * (N + 1) + [Role.UNWRITTEN] * 5
    assert dataset.space.joints[0].largest_step == 1


def test_a_column_that_most_demos_lack_is_skipped_and_masks_and_marks_are_followed(capsys):
    arrays = {f"data/demo_{n}/{key}": STEPS + n for n in range(4) for key in ("actions", "obs/robot0_eef_pos")}
    arrays |= {
        "data/demo_0/obs/robot0_eef_quat": STEPS[:1],
        "mask/train": np.array(["demo_0", "demo_1", "demo_2"], "S"),
    }
    with h5py.File(file := write("demo.hdf5", arrays), "a") as opened:
        for n in range(3):
            opened[f"data/demo_{n}"].attrs["success"] = n != 1
    assert load(file, fps=20).roles[:: N + 1].tolist() == [0, Role.FAILURE, 0, Role.DISCARDED]
    assert "robot0_eef_quat" in capsys.readouterr().err


def test_dated_files_keep_their_order_and_their_stacked_camera_and_sentence():
    for n, name in enumerate(["20250301_170000", "20250302_090000"]):
        arrays = {"action": STEPS + n, "qpos": STEPS, "cam": FRAMES[:, None], "language_instruction": f"task {n}"}
        write(f"data/episode_{name}.hdf5", arrays)
    dataset = load(Path("data"), fps=30)
    assert (dataset.tasks, frame_numbers(frames_of(dataset)[0])) == (["task 0", "task 1"], [*range(N + 1)] * 2)


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        (
            {"episode_index": [0, 1], "state": [STEPS.tolist()] * 2, "action": [STEPS.tolist()] * 2},
            "one row for each episode",
        ),
        ({"episode_index": [0] * 3, "timestamp": [0, 0.1, 0.2], "state": [1, 2, 3], "action": [1, 2, 3]}, "say 10 fps"),
    ],
)
def test_a_table_that_would_be_misread_is_refused(cli, columns, words):
    pq.write_table(pa.table(columns), "rows.parquet")
    assert words in cli("check", "--dataset.root=rows.parquet", "--dataset.fps=30", status=2)


def as_hdf5(path, numbers, group="data/demo_0/"):
    frames = np.array([numbered_frame(n, (16, 16)) for n in numbers])
    write(
        f"{path}.hdf5", {f"{group}actions": numbers[:, None], f"{group}state": numbers[:, None], f"{group}cam": frames}
    )


def as_table(path, numbers, cell=lambda path, n: encoded(numbered_frame(n, (16, 16)))):
    columns = {"episode_index": [path.name] * 3, "state": [0, 1, 2], "action": [0, 1, 2]}
    columns |= {"image": [cell(path, n) for n in numbers]}
    pq.write_table(pa.table(columns | {"state": numbers}), f"{path}.parquet")


def as_named_images(path, numbers):
    def cell(path, number):
        (image := path.with_name(f"{path.name}_{number % 3}.png")).write_bytes(
            encoded(numbered_frame(number, (16, 16)))
        )
        return image.name

    as_table(path, numbers, cell)


def as_zarr(path, numbers):
    import zarr

    root = zarr.open_group(path, mode="w")
    frames = np.array([numbered_frame(n, (16, 16)) for n in numbers])
    for key, values in {
        "data/state": numbers,
        "data/action": numbers,
        "data/img": frames,
        "meta/episode_ends": np.array([3]),
    }.items():
        root[key] = values


def as_lerobot(path, numbers, **options):
    draw, columns = lambda key, row: numbered_frame(numbers[row]), {arm.STATE: numbers[:, None]}
    write_dataset(path, [3], draw=draw, numbers=columns, fps=10, **options)


WRITERS = {
    "demos": as_hdf5,
    "episodes": lambda path, numbers: as_hdf5(path, numbers, ""),
    "table": as_table,
    "named images": as_named_images,
    "zarr": as_zarr,
    "videos": as_lerobot,
    "LeRobot's images": lambda path, numbers: as_lerobot(path, numbers, cell=encoded),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", WRITERS)
@settings(max_examples=4)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("abc-+")), min_size=3, max_size=5))
def test_however_files_come_and_go_each_row_keeps_its_frame(tmp_path_factory, form, changes):
    """Each change writes a file again (+), removes it (-), or exchanges its name with another's."""
    folder, contents = tmp_path_factory.mktemp("changing"), {"b": 0}
    for turn, (name, change) in enumerate([("b", "+"), *changes], 1):
        before = dict(contents)
        if change == "+":
            contents[name] = turn
        elif change == "-":
            contents = {own: content for own, content in contents.items() if own != name} or contents
        else:
            contents = {{name: change, change: name}.get(own, own): content for own, content in contents.items()}
        for own in before.keys() - contents:
            for file in (
                file for path in folder.glob(f"{own}*") for file in [path, *path.rglob("*")] if file.is_file()
            ):
                file.unlink()
        for own in (own for own in contents if contents[own] != before.get(own)):
            WRITERS[form](folder / own, 3 * contents[own] + np.arange(3))
        is_one_folder = form in ("demos", "episodes", "table", "named images")
        dataset = load(
            folder if is_one_folder else [folder / own for own in sorted(contents)], fps=10, mend_wild_values=False
        )
        assert frame_numbers(frames_of(dataset)[0]) == dataset.state[:, 0].tolist()


def test_an_image_that_a_table_names_is_read_again_when_it_changes(tmp_path):
    as_named_images(tmp_path / "a", np.arange(3))
    load(tmp_path, fps=10)
    (tmp_path / "a_1.png").write_bytes(encoded(numbered_frame(77, (16, 16))))
    assert frame_numbers(frames_of(load(tmp_path, fps=10))[0]) == [0, 77, 2]
