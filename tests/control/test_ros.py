"""The ROS 2 node, against a real rclpy on loopback. The guide's own commands train and start it."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from vqtrain.cli.main import main

from support import PROJECT, arm, finish, free_port
from support.bags import write_reaching_bags
from support.guides import step_with

pytestmark = pytest.mark.slow

# Fast DDS would otherwise announce itself on every network interface.
LOOPBACK_ONLY = """<profiles xmlns="http://www.eprosima.com">
<transport_descriptors><transport_descriptor><transport_id>loopback</transport_id><type>UDPv4</type>
<interfaceWhiteList><address>127.0.0.1</address></interfaceWhiteList></transport_descriptor></transport_descriptors>
<participant profile_name="test" is_default_profile="true"><rtps>
<userTransports><transport_id>loopback</transport_id></userTransports><useBuiltinTransports>false</useBuiltinTransports>
<builtin><metatrafficUnicastLocatorList><locator><udpv4><address>127.0.0.1</address></udpv4></locator>
</metatrafficUnicastLocatorList><initialPeersList><locator><udpv4><address>127.0.0.1</address></udpv4></locator>
</initialPeersList></builtin></rtps></participant></profiles>"""


def from_the_guide(word):
    return step_with("ros.md", word).commands[0]


@pytest.fixture(scope="module")
def ros(tmp_path_factory):
    """ROS's Python, and its environment."""
    python = os.environ.get("VQTRAIN_ROS_PYTHON")
    found = python and subprocess.run([python, "-c", "import rclpy"], capture_output=True)
    if not found or found.returncode:
        pytest.skip("VQTRAIN_ROS_PYTHON does not name a Python with rclpy")
    folder = tmp_path_factory.mktemp("ros")
    (folder / "loopback.xml").write_text(LOOPBACK_ONLY)
    variables = {
        "FASTDDS_DEFAULT_PROFILES_FILE": str(folder / "loopback.xml"),
        "FASTRTPS_DEFAULT_PROFILES_FILE": str(folder / "loopback.xml"),
        "ROS_AUTOMATIC_DISCOVERY_RANGE": "SYSTEM_DEFAULT",
        "ROS_HOME": str(folder),
    }
    return python, variables


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspace")
    write_reaching_bags(folder / "my_bags")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert main([*from_the_guide("--resume=true")[1:], *arm.QUICK, "--batch_size=16"]) == 0
        assert main(from_the_guide("export")[1:]) == 0
    return folder


@pytest.mark.parametrize("runtime", ["pytorch", "onnx"])
def test_the_node_moves_an_arm_only_while_it_is_started_and_its_topics_are_fresh(ros, workspace, runtime):
    python, variables = ros
    variables = variables | {"ROS_DOMAIN_ID": str(1 + free_port() % 100)}
    if runtime == "onnx":  # ROS's Python has no PyTorch.
        step = step_with("ros.md", "onnx_policy.ros")
        command, folder, paths = step.commands[0][1:], workspace / "outputs/for_onnx", []
    else:
        step = step_with("ros.md", "vqtrain", "ros")
        command, folder = ["-m", *step.commands[0]], workspace
        paths = [PROJECT / "src", sysconfig.get_path("purelib")]
    command += ["--ros-args", "-r", "/joint_states:=/robot/joint_states", "-p", "use_sim_time:=true"]
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    with (
        Path("node.log").open("w") as log,
        subprocess.Popen([python, *command], cwd=folder, env=environment, stdout=log, stderr=log) as node,
    ):
        try:
            printed = finish([python, PROJECT / "tests/support/ros_arm.py"], env=variables)
        finally:
            node.terminate()
    assert node.returncode == 0, Path("node.log").read_text()
    step.assert_printed(Path("node.log").read_text())
    found = json.loads(next(line for line in printed.splitlines() if line.startswith("{")))
    assert found["start without a camera"][0] is False
    assert "/front/image_raw" in found["start without a camera"][1]
    assert "Holding still. No new data from /front/image_raw" in found["without the camera"]
    assert (found["commands before the start"], found["targets while stale"], found["commands after the stop"]) == (
        0,
        1,
        0,
    )
    assert [found["pose"][joint] for joint in arm.JOINTS] == pytest.approx(arm.goals(1, 0)[0], abs=4)
    assert found["lead"] == 10**8


def test_each_kind_of_command_is_published_as_it_was_read(ros):
    program = """if True:
        import numpy as np
        from rclpy.serialization import deserialize_message, serialize_message
        from builtin_interfaces.msg import Time
        from runtime.ros import messages, topics
        for kind, (field, *_) in [*messages.USUAL_FIELDS.items(), ("std_msgs/msg/Int32", ["data"])]:
            names = ["a", "b"] if "Joint" in kind else ["data.0", "data.1"] if kind == messages.ARRAY else None
            names = names or list(messages.numbers_of(topics.message_class(kind)(), kind, field))
            topic = {"type": kind, "field": field, "names": names, "frame": "base", "lead": 0}
            values = np.arange(1, 1 + len(names), dtype="f4")
            sent = topics.command_message([(topic, values)], Time(sec=5), 10)
            got = deserialize_message(serialize_message(sent), type(sent))
            assert messages.numbers_of(got, kind, field) == dict(zip(names, values)), kind
            print(kind)
    """
    printed = finish([ros[0], "-c", program], env={"PYTHONPATH": str(PROJECT / "src/vqtrain")})
    assert len(printed.split()) == 8


def test_a_policy_from_bags_is_scored_and_fine_tuned_on_its_own_topics(cli, workspace):
    flags = [f"--policy.path={workspace / 'outputs/my_run'}", f"--dataset.root={workspace / 'my_bags'}"]
    assert "On episode 2" in cli("eval", *flags)
    cli(*flags, "--steps=2", "--output_dir=tuned")
    topics = json.loads(Path("tuned/checkpoints/000002/pretrained_model/config.json").read_text())["features"]["topics"]
    assert topics["action"]["topic"] == "/arm_controller/joint_trajectory"


def test_without_ros_it_says_where_rclpy_comes_from(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "rclpy", None)
    assert "Source your ROS" in cli("ros", "--policy.path=run", "--ros-args", "-r", "a:=b", status=2)
