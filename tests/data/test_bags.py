"""ROS bags as datasets."""

import io
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from vqtrain.config.commands import DatasetConfig
from vqtrain.config.policy import PolicyConfig
from vqtrain.data.assembly import Request, survey_dataset
from vqtrain.data.findings import Findings
from vqtrain.errors import UsageError
from vqtrain.runtime.ros import messages
from vqtrain.runtime.ros.topics import Subscribed, stopping

from support import PROJECT, finish, load
from support.bags import START, STORES, build, image, joints, trajectory, write_bag
from support.datasets import frame_numbers, numbered_frame

TWIST, WRENCH = messages.TWISTS[0], messages.WRENCH


def clock_joints(seconds=2.0, topic="/joint_states", rate=50):
    """Each joint shows the time of its message. Their order changes, and the gripper publishes alone."""
    found = []
    for step, time in enumerate(np.arange(0, seconds, 1 / rate)):
        found.append(joints(time, topic, **dict([("pan", time), ("lift", 10 + time)][:: -1 if step % 2 else 1])))
        found.append(joints(time, topic, gripper=20 + time))
    return found


def episode(seconds=2.0):
    ticks = np.arange(0, seconds, 0.1)
    commands = [
        joints(time + 0.01, "/leader/joint_states", pan=time + 1, lift=time + 11, gripper=time + 21) for time in ticks
    ]
    frames = [
        image(time, "/front/color/image_raw", numbered_frame(n)[..., ::-1], "bgr8") for n, time in enumerate(ticks)
    ]
    return clock_joints(seconds) + commands + frames


def assert_is_the_episode(dataset, number=0):
    timesteps = np.array(dataset.episodes[number])
    ticks = np.arange(len(timesteps))[:, None] / 10
    assert (dataset.fps, len(timesteps)) in ((10, 19), (10, 20))
    assert dataset.state_vectors[0].names == ["pan", "lift", "gripper"]
    assert [camera.key for camera in dataset.cameras] == ["observation.images.front"]
    np.testing.assert_allclose(dataset.state[timesteps], ticks + np.array([0, 10, 20]), atol=1e-3)
    np.testing.assert_allclose(dataset.actions[timesteps], ticks + np.array([1, 11, 21]), atol=1e-3)
    assert list(frame_numbers(dataset.images_at(timesteps)[0])) == list(range(len(timesteps)))


@pytest.mark.parametrize("form", ["mcap", "sqlite3", "mcap+message", "sqlite3+file", "ros1"])
def test_every_storage_gives_the_same_episode_with_joints_matched_by_name(form):
    assert_is_the_episode(load(write_bag(Path("bags/one"), episode(), form)))


@pytest.mark.parametrize("has_metadata", [True, False])
def test_a_split_bag_is_one_episode(has_metadata):
    bag = Path("bags/run")
    write_bag(bag, [message for message in episode() if message[0] < 0.95])
    write_bag(Path("rest/run"), [message for message in episode() if message[0] >= 0.95])
    for index, part in enumerate((bag, Path("rest/run"))):
        next(part.glob("*.mcap")).rename(bag / f"run_{index}.mcap")
    metadata = yaml.safe_load((bag / "metadata.yaml").read_text())
    metadata["rosbag2_bagfile_information"]["relative_file_paths"] = ["run_0.mcap", "run_1.mcap"]
    (bag / "metadata.yaml").write_text(yaml.safe_dump(metadata))
    if not has_metadata:
        (bag / "metadata.yaml").unlink()
    assert_is_the_episode(load(Path("bags")))


def test_episodes_are_in_the_order_of_their_numbers():
    for number in (10, 2):
        write_bag(Path(f"bags/take_{number}"), episode(seconds=number / 2))
    assert [round(len(span), -1) for span in load(Path("bags")).episodes.values()] == [10, 50]


@pytest.mark.slow
@given(st.integers(0, 1000))
def test_an_observation_is_the_latest_message_and_never_one_from_the_future(tmp_path_factory, seed):
    random = np.random.default_rng(seed)
    times = np.cumsum(random.uniform(0.001, 0.1, 40)).round(4)
    found = [joints(time, "/joint_states", pan=time) for time in times] + [joints(t, "/command", pan=t) for t in times]
    readings = load(write_bag(tmp_path_factory.mktemp("bags") / "one", found), fps=7).state[:, 0]
    ticks = times[0] + np.arange(len(readings)) / 7
    np.testing.assert_allclose(readings, times[np.searchsorted(times, ticks + 1e-5) - 1], atol=1e-4)


def test_without_commands_the_action_is_the_next_state():
    dataset = load(write_bag(Path("bags/one"), clock_joints()), fps=10)
    np.testing.assert_array_equal(dataset.actions[:-1], dataset.state[1:])
    assert [dataset.topics[vector.key].topic for vector in dataset.action_vectors] == ["~/command", "~/gripper_command"]
    assert any("The action is the next state" in note for note in dataset.findings.notes)


def test_each_kind_of_message_gives_its_numbers_and_any_other_by_its_path():
    found = []
    for time in np.arange(0, 2, 0.1):
        found += [
            (time, "/tool", messages.POSE, {"pose": {"position": {"y": time}, "orientation": {"w": 1}}}),
            (time, "/cmd_vel", TWIST, {"angular": {"z": 2 * time}}),
            (time, "/gripper/command", messages.ARRAY, {"data": [3 * time]}),
            (time, "/battery", "sensor_msgs/msg/BatteryState", {"cell_voltage": [1, 4 * time]}),
        ]
    root = write_bag(Path("bags/one"), found)
    dataset = load(root, state_keys=["/tool", "/battery.cell_voltage.1"])
    assert [vector.key for vector in dataset.action_vectors] == ["action", "action.gripper_command"]
    assert dataset.state_vectors[0].names[:2] == ["pose.position.x", "pose.position.y"]
    np.testing.assert_allclose(dataset.state[10], [0, 1, 0, 0, 0, 0, 1, 4], atol=1e-5)
    np.testing.assert_allclose(dataset.actions[10], [0, 0, 0, 0, 0, 2, 3], atol=1e-5)
    with pytest.raises(UsageError, match=r"it has no field volts\. It has: header, voltage"):
        load(root, state_keys=["/battery.volts"])
    with pytest.raises(UsageError, match=r"Did you mean /tool\?"):
        load(root, state_keys=["/toll"])


def test_a_trajectory_is_followed_until_the_next_replaces_it():
    found = clock_joints()
    found.append(trajectory(0.5, "/arm/joint_trajectory", ["lift", "pan"], (0, [0, 0]), (2, [20, 2])))
    found.append(trajectory(1.5, "/arm/joint_trajectory", ["pan", "lift"], (0.2, [7, 8])))
    dataset = load(write_bag(Path("bags/one"), found), fps=10, mend_wild_values=False)
    assert dataset.action_vectors[0].names == ["lift", "pan"]
    np.testing.assert_allclose(dataset.actions[[2, 10, 18]], [[10.2, 0.2], [5.5, 0.55], [8, 7]], atol=0.11)


def test_an_unclear_choice_is_refused_with_flags_that_work(cli):
    other = [joints(time, "/filtered/command", pan=0, lift=time, gripper=0) for time in np.arange(0, 2, 0.1)]
    write_bag(Path("bags/one"), episode() + other)
    printed = cli("check", "--dataset.root=bags", status=2)
    assert "not clear which of /filtered/command, /leader/joint_states holds the commands" in printed
    assert "/front/color/image_raw (Image): 10 Hz, longest gap 0.10 s" in printed
    assert "--dataset.action_keys='[/leader/joint_states]'" in printed
    assert_is_the_episode(load(Path("bags"), action_keys=["/leader/joint_states"]))


@pytest.mark.parametrize(
    ("stamps", "warning"), [(lambda _: 0, "are zero"), (lambda seconds: START + seconds - 37, "another clock, 37.00 s")]
)
def test_bad_stamps_are_reported_and_change_nothing(stamps, warning):
    dataset = load(write_bag(Path("bags/one"), episode(), stamps=stamps))
    assert_is_the_episode(dataset)
    assert any(warning in text for text in dataset.findings.warnings)
    assert dataset.topics["observation.state"].age is None


def test_a_long_gap_is_left_out_and_a_silent_velocity_is_a_stop():
    found = [message for message in clock_joints(6) if not 1 < message[0] < 2.5]
    found += [(time, "/cmd_vel", TWIST, {"linear": {"x": 1}}) for time in np.arange(0, 6, 0.02) if not 4 < time < 5]
    dataset = load(write_bag(Path("bags/one"), found), fps=10)
    before, after = dataset.stretches(0)
    assert (len(before), round(float(dataset.state[after.start, 0]), 1)) == (13, 2.5)
    assert set(dataset.actions[np.abs(dataset.state[:, 0] - 4.6) < 0.25, 0]) == {0}
    assert ["/joint_states has a long gap" in text for text in dataset.findings.warnings].count(True) == 1
    assert any("/cmd_vel has a long gap, which is read as a stop" in text for text in dataset.findings.warnings)


def arrays(topic, *timed):
    return [(time, topic, messages.ARRAY, {"data": list(values)}) for time, *values in timed]


def test_an_array_for_a_velocity_controller_is_a_velocity_whatever_its_numbers():
    speeds = arrays("/forward_velocity_controller/commands", *((t, 1 + t, 5) for t in np.arange(0, 2, 0.1)))
    dataset = load(write_bag(Path("bags/one"), clock_joints() + speeds))
    assert [joint.kind for joint in dataset.space.joints] == ["velocity"] * 2
    last, guessed = np.array([1.0, 5]), np.array([0.0, 5])
    topic = vars(dataset.topics["action"])
    assert stopping(topic, last, guessed).tolist() == [0, 0]
    assert stopping(topic | {"topic": "/position_controller/commands"}, last, guessed).tolist() == [1, 5]


@pytest.mark.parametrize("has_commands", [False, True])
def test_two_arms_with_the_same_joint_names_are_kept_apart(has_commands):
    found = []
    for time in np.arange(0, 3, 0.1):
        for side, pan in (("left", time), ("right", 50 + time)):
            found.append(joints(time, f"/{side}/joint_states", pan=pan))
            found += [joints(time, f"/{side}/command", pan=pan)] if has_commands and time > 2 else []
    dataset = load(write_bag(Path("bags/one"), found))
    np.testing.assert_allclose(dataset.actions, dataset.state, atol=0.11)
    assert dataset.actions[0, 1] >= 50


def test_a_gripper_that_is_commanded_only_on_change_keeps_the_approach():
    root = write_bag(Path("bags/one"), clock_joints(6) + arrays("/gripper/commands", (3, 0.1), (5, 0.9)))
    with pytest.raises(UsageError, match=r"next_state, ?/gripper/commands"):
        load(root)
    dataset = load(root, action_keys=["next_state", "/gripper/commands"], fps=10)
    assert dataset.actions.shape[1] == 3
    assert dataset.actions[[0, 29, 31, 52], 2] == pytest.approx([0.9, 0.9, 0.1, 0.9])


def test_empty_messages_passive_joints_and_other_nodes_topics_are_not_misread():
    found = [(0, "/joint_states", messages.JOINT_STATE, {}), image(0.5, "/detector/debug_image", numbered_frame(0))]
    for time in np.arange(0.01, 2, 0.1):
        fields = {"name": ["pan", "mimic", "passive"], "position": [time, 1, np.nan], "velocity": [7, 7, 7]}
        found.append((time, "/joint_states", messages.JOINT_STATE, fields))
        found.append(joints(time, "/robot_state_broadcaster/desired_joint_states", pan=9))
    dataset = load(write_bag(Path("bags/one"), found), exclude_joints=["mimic"])
    assert (dataset.state_vectors[0].names, dataset.cameras, dataset.fps) == (["pan"], [], 10)
    np.testing.assert_allclose(dataset.actions[:3, 0], [0.11, 0.21, 0.31], atol=1e-5)
    assert any("no values for passive" in warning for warning in dataset.findings.warnings)


def test_a_leader_beside_another_command_or_a_lone_target_pose_is_refused():
    for name, extra in (("a", trajectory(0, "/arm/joint_trajectory", ["other"], (0, [1]))), ("b", None)):
        base = episode() if extra else [*clock_joints(), (0, "/aruco/target_pose", messages.POSE, {})]
        with pytest.raises(UsageError, match="not clear which"):
            load(write_bag(Path(name, "one"), [*base, *filter(None, [extra])]))


def test_the_node_takes_messages_that_arrive_very_late_for_stale():
    subscribed = Subscribed(
        {
            "topic": "/joints",
            "type": messages.JOINT_STATE,
            "field": "position",
            "names": ["pan"],
            "rate": 50,
            "age": 0.01,
        }
    )
    message = build(
        STORES[2], messages.JOINT_STATE, {"header": {"stamp": {"sec": 100}}, "name": ["pan"], "position": [1]}
    )
    for now, age, staleness in ((100.02, 0, ""), (100.13, 0.1, ""), (105.03, 5, "5.0 s late")):
        subscribed.receive(message, now)
        assert subscribed.extra_age(now) == pytest.approx(age)
        assert staleness in subscribed.staleness(now) if staleness else subscribed.staleness(now) is None


def test_a_short_contact_between_two_timesteps_keeps_its_peak():
    forces = [(n / 500, "/ft", WRENCH, {"wrench": {"force": {"z": -40.0 * (n == 517)}}}) for n in range(1000)]
    dataset = load(write_bag(Path("bags/one"), episode() + forces), state_keys=["/joint_states", "/ft"])
    assert dataset.state[10:13, 5].tolist() == [0, -40, 0]


@pytest.mark.parametrize("form", ["mcap", "sqlite3", "ros1"])
def test_a_bag_that_was_cut_off_gives_what_it_holds_or_is_named(cli, form):
    for name in ("a", "b"):
        write_bag(Path("bags", name), episode(), form)
    file = next(path for path in Path("bags").rglob("b*.*") if path.is_file())
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    Path("bags/b/metadata.yaml").unlink(missing_ok=True)
    printed = cli("check", "--dataset.root=bags", status=2)
    assert "(episode 1) cannot be read" in printed
    assert "--dataset.exclude_episodes='[1]'" in printed
    assert_is_the_episode(load(Path("bags"), exclude_episodes=[1]))


@pytest.mark.slow
def test_memory_does_not_grow_with_the_images_of_a_bag(empty_cache):
    def peak(seconds):
        frames = [image(time, "/front/image", np.zeros((240, 320, 3), np.uint8)) for time in np.arange(0, seconds, 0.1)]
        root = write_bag(Path(f"bags_{seconds}/one"), clock_joints(seconds, rate=10) + frames)
        tracemalloc.start()
        survey_dataset(Request(DatasetConfig(root=root), PolicyConfig(), {}), Findings()).frames.open(1, Findings())
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(40) - peak(4) < 0.1 * 360 * 240 * 320 * 3


def decoded(kind, **fields):
    return messages.image_of(build(STORES[2], kind, fields), kind)


def compressed(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("encoding", "row", "pixel"),
    [
        ("rgb8", [200, 10, 30] * 2 + [99], [200, 10, 30]),
        ("bgra8", [30, 10, 200, 255] * 2, [200, 10, 30]),
        ("mono8", [7, 7], [7]),
        ("yuv422", [90, 81, 240, 81], [254, 0, 0]),
        ("yuv422_yuy2", [81, 90, 81, 240], [254, 0, 0]),
        ("16UC1", [1, 2] * 2, [513]),
        ("32FC1", [0, 0, 192, 63] * 2, [1.5]),
    ],
)
def test_raw_encodings(encoding, row, pixel):
    found = decoded(messages.IMAGE, height=3, width=2, encoding=encoding, data=np.array(row * 3))
    np.testing.assert_array_equal(found, np.tile(pixel, (3, 2, 1)))


def test_compressed_colours_and_depths():
    def read(description, content):
        return decoded(messages.COMPRESSED_IMAGE, format=description, data=np.frombuffer(content, np.uint8))[0, 0]

    header = np.array([0, 1000, -100], "<f4").tobytes()
    depths = compressed(np.full((2, 2), 400, np.uint16))
    assert read("bgr8; png compressed bgr8", compressed(np.full((2, 2, 3), [9, 8, 7], np.uint8))).tolist() == [9, 8, 7]
    assert read("16UC1; compressedDepth png", header + depths) == 400
    assert read("32FC1; compressedDepth", header + depths) == 2
    with pytest.raises(ValueError, match="bayer_rggb8"):
        decoded(messages.IMAGE, height=2, width=2, encoding="bayer_rggb8", data=np.zeros(4))


@pytest.mark.slow
@pytest.mark.parametrize("compression", ["none", "bz2", "lz4"])
def test_a_bag_that_ros_1_itself_wrote(compression):
    if not (shutil.which("rosbag") and Path("/usr/lib/python3/dist-packages/sensor_msgs").exists()):
        pytest.skip("Debian's python3-rosbag and python3-sensor-msgs are not installed")
    Path("bags").mkdir()
    for number in range(20):
        Path(f"{number}.rgb").write_bytes(numbered_frame(number).tobytes())
    finish(["/usr/bin/python3", PROJECT / "tests/support/write_with_ros1.py", "bags/one.bag", compression])
    assert_is_the_episode(load(Path("bags")))
