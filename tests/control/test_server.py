"""`vqtrain serve`, over real sockets on loopback."""

import contextlib
import io
import json
import os
import pickle
import urllib.request

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from vqtrain import Policy
from vqtrain.control import wire
from vqtrain.control.description import describe
from vqtrain.control.session import Session
from vqtrain.policy.weights import load_model

from support import arm, finish, make_model, raw_observation
from support.server import serving

KEY = "a key for this test"
SEEN = {arm.STATE: arm.HOME, arm.GOAL: arm.goals(1, seed=1)[0]}


@pytest.fixture(scope="module")
def address(reaching):
    with serving(reaching[1], KEY) as found:
        yield found


@contextlib.contextmanager
def client(address, key=KEY, **options):
    with connect(address, additional_headers={"Authorization": f"Api-Key {key}"}, proxy=None, **options) as socket:
        socket.metadata = wire.unpack(socket.recv())
        yield socket


def ask(socket, request):
    socket.send(wire.pack(request) if isinstance(request, dict) else request)
    reply = socket.recv()
    return reply if isinstance(reply, str) else wire.unpack(reply)


@pytest.mark.slow
def test_each_connection_acts_as_a_policy_of_its_own(address, reaching):
    goals = arm.goals(2, seed=1)
    episodes = [arm.drive(Policy.from_pretrained(reaching[1], "cpu"), goal, n_steps=24) for goal in goals]
    with client(address) as first, client(address) as second:
        assert first.metadata["observations"][arm.STATE] == {"dtype": "float32", "shape": [3], "names": arm.JOINTS}
        assert [first.metadata[key] for key in ("action_names", "fps", "action_horizon")] == [arm.JOINTS, 10, 4]
        for step in range(0, 24, 4):
            for socket, goal, (states, actions) in zip((first, second), goals, episodes, strict=True):
                reply = ask(socket, {arm.STATE: states[step], arm.GOAL: goal, "reset": step == 0, "seed": 0})
                np.testing.assert_allclose(reply["actions"], actions[step : step + 4], atol=1e-4)


@pytest.mark.slow
def test_an_arm_that_was_put_back_home_is_not_sent_on_from_the_last_episode(address, reaching):
    states, _ = arm.drive(Policy.from_pretrained(reaching[1], "cpu"), SEEN[arm.GOAL], n_steps=40)
    with client(address) as socket:
        for state in states[::4]:
            ask(socket, SEEN | {arm.STATE: state})
        assert np.abs(ask(socket, SEEN)["actions"][0] - arm.HOME).max() < 3


@pytest.mark.slow
@pytest.mark.parametrize("sends_history", [True, False])
def test_a_policy_with_history_gets_it_although_it_is_asked_now_and_then(sends_history):
    model = make_model(n_cameras=0, n_obs_steps=3, n_action_steps=4, state_movement=True, bet_softmax_temperature=0)
    start, change = raw_observation(model.eval(), 0), raw_observation(model, 1)
    # Control steps without an observation are interpolated linearly, so only a curve needs the history.
    seen = [{key: start[key] + change[key] * (t / 9) ** (1 + sends_history) for key in start} for t in range(12)]
    policy, session = Policy(model), Session(model, describe(model))
    actions = [policy.select_action(observation) for observation in seen]
    for step in range(0, 12, 4):
        request = seen[step] | ({"history": seen[max(0, step - 2) : step]} if sends_history else {})
        found = wire.unpack(session.answer(wire.pack(request)))["actions"]
        np.testing.assert_allclose(found, actions[step : step + 4], atol=1e-4)


def array(**changes):
    return {b"__ndarray__": True, b"data": bytes(12), b"dtype": "<f4", b"shape": [3]} | {
        name.encode(): value for name, value in changes.items()
    }


BAD_MESSAGES = [
    ("hello", "is text"),
    (b"\xc1", "malformed"),
    (pickle.dumps(SEEN), "malformed"),
    (msgpack.packb([1]), "holds a list"),
    ({}, "lacks"),
    (SEEN | {arm.STATE: np.zeros(4)}, "has shape (4,)"),
    (SEEN | {arm.STATE: np.full(3, np.nan)}, "NaN"),
    (SEEN | {arm.STATE: array(dtype="O")}, "not numbers or text"),
    (SEEN | {arm.STATE: array(shape=[10**12])}, "malformed"),
    ({key: value[None] for key, value in SEEN.items()}, "batch axis"),
    (SEEN | {"n_executed": -1}, "whole number"),
    (SEEN | {"history": 3}, "must be a list"),
]


@pytest.mark.slow
def test_a_bad_message_gets_a_clear_error_and_everyone_goes_on(address):
    with client(address) as other, client(address) as socket:
        assert [words for message, words in BAD_MESSAGES if words not in ask(socket, message)] == []
        assert ask(socket, SEEN)["actions"].shape == (4, 3)
        with pytest.raises(ConnectionClosed, match=r"message too big|no close frame"):
            ask(socket, bytes(2**26 + 1))
        assert ask(other, SEEN)["actions"].shape == (4, 3)


@pytest.mark.slow
def test_wrong_input_is_refused_to_the_client(address):
    with client(address) as socket:
        assert "radians in place of degrees" in ask(socket, SEEN | {arm.STATE: np.radians(arm.HOME)})


@pytest.mark.slow
@pytest.mark.parametrize(("options", "status"), [({"key": "another"}, 401), ({"origin": "http://localhost"}, 403)])
def test_a_wrong_key_and_a_web_page_are_refused(address, options, status):
    with pytest.raises(InvalidStatus, match=str(status)), client(address, **options):
        pass
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert direct.open(address.replace("ws", "http") + "/healthz").read() == b"OK\n"


@pytest.mark.slow
def test_beyond_loopback_it_demands_a_key_and_a_busy_port_is_named(cli, address, reaching, monkeypatch):
    monkeypatch.delenv("VQTRAIN_API_KEY", raising=False)
    # There is no such policy, so nothing could be bound even without the refusal.
    assert "VQTRAIN_API_KEY" in cli("serve", "--policy.path=./missing", "--host=0.0.0.0", status=2)
    assert "another --port" in cli("serve", f"--policy.path={reaching[1]}", f"--port={address.split(':')[2]}", status=2)


OPENPI_ROBOT = """
import json, sys
import numpy as np
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.websocket_client_policy import WebsocketClientPolicy

remote = WebsocketClientPolicy(sys.argv[1], api_key=sys.argv[2])
policy = ActionChunkBroker(remote, remote.get_server_metadata()["action_horizon"])
home, goal = map(np.array, json.loads(sys.argv[3]))
for episode in range(2):
    policy.reset()
    state = home
    for step in range(60):
        seen = {"observation.state": state, "observation.environment_state": goal, "prompt": "reach"}
        state = state + 0.4 * (policy.infer(seen)["actions"] - state)
    print(np.abs(state - goal).max())
"""


@pytest.mark.slow
def test_the_real_openpi_client_drives_an_arm_to_its_goal(address):
    if not (python := os.environ.get("VQTRAIN_OPENPI_PYTHON")):
        pytest.skip("`make test` builds the environment that openpi-client needs")
    places = json.dumps([value.tolist() for value in SEEN.values()])
    misses = finish([python, "-W", "ignore", "-c", OPENPI_ROBOT, address, KEY, places], env={"no_proxy": "*"}).split()
    assert [float(miss) < 5 for miss in misses] == [True, True]


@pytest.fixture(scope="module")
def model(reaching):
    return load_model(reaching[1])


def reply_of(session, request):
    return wire.unpack(session.answer(wire.pack(request)))


@pytest.mark.slow
@given(st.lists(st.tuples(st.integers(0, 4), st.sampled_from(["right", "right", "zero", "wild", "anew"])), max_size=9))
def test_whatever_a_client_does_the_first_action_is_near_the_robot(model, turns):
    """It executes any part of a reply without saying so, misreads a joint now and then, and reconnects."""
    session, state, was_misread = Session(model, describe(model)), arm.HOME, True
    reach = session._runner.guards.largest_step + session._runner.guards.largest_lag + 1e-3
    for n_executed, how in turns:
        session = Session(model, describe(model)) if how == "anew" else session
        is_misread = how in ("zero", "wild") and not was_misread
        reading = state * [1, 0 if how == "zero" else 9, 1] if is_misread else state
        try:
            actions = reply_of(session, SEEN | {arm.STATE: reading})["actions"]
        except ValueError:
            assert is_misread
        else:
            assert (
                np.abs(actions[0] - state) <= reach + (np.abs(reading - state) < 2 * reach) * is_misread * reach
            ).all()
            for action in actions[:n_executed]:
                state = state + arm.LAG * (action - state)
        was_misread = is_misread


@pytest.mark.slow
@pytest.mark.parametrize("reset", [True, 1, np.array([1]), np.array(True)])
def test_reset_is_obeyed_however_it_is_packed(model, reset):
    session = Session(model, describe(model))
    first = reply_of(session, SEEN | {"reset": True, "seed": 0})
    np.testing.assert_array_equal(reply_of(session, SEEN | {"reset": reset, "seed": 0})["actions"], first["actions"])
    assert first["status"] == {
        "progress": pytest.approx(0, abs=0.1),
        "is_finished": False,
        "is_lost": False,
        "reason": "",
    }


def test_a_compressed_or_padded_image_is_the_same_image():
    model = make_model(n_cameras=1, vision_backbone="small", bet_softmax_temperature=0).eval()
    seen = raw_observation(model) | {"camera0": np.uint8(np.indices((40, 56, 3))[1] * 4 + 9)}
    Image.fromarray(seen["camera0"]).save(jpeg := io.BytesIO(), "JPEG", quality=95)
    forms = [seen["camera0"], jpeg.getvalue(), np.pad(seen["camera0"], [(8, 8), (0, 0), (0, 0)])]
    plain, *others = (reply_of(Session(model, describe(model)), seen | {"camera0": form})["actions"] for form in forms)
    np.testing.assert_allclose(others, [plain] * 2, atol=2e-3)
    for form, words in ((jpeg.getvalue()[:200], "not a complete JPEG"), (np.full((56, 56, 3), 99, "u1"), "has shape")):
        with pytest.raises(ValueError, match=words):
            reply_of(Session(model, describe(model)), seen | {"camera0": form})
