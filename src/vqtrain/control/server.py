"""`vqtrain serve`: a policy behind openpi's websocket protocol."""

import asyncio
import hmac
import ipaddress
import os
import time
from http import HTTPStatus
from typing import Any

from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

from vqtrain import console
from vqtrain.config.commands import ServeConfig
from vqtrain.control import wire
from vqtrain.control.description import describe
from vqtrain.control.network import TorchNetwork
from vqtrain.control.policy import our_errors
from vqtrain.device import choose_device
from vqtrain.errors import UsageError, VQTrainError
from vqtrain.policy.model import VQBeT
from vqtrain.policy.weights import load_model
from vqtrain.portable.inputs import TASK, Spec, read_observation
from vqtrain.portable.runner import Runner

KEY_VARIABLE = "VQTRAIN_API_KEY"
_LARGEST_MESSAGE = 64 * 2**20
# openpi's clients do not say when an episode ends. One that stays silent this long past its actions has.
_SILENT_SECONDS = 2.0


class Session:
    """One connection's episode."""

    def __init__(self, model: VQBeT, spec: Spec) -> None:
        self.spec, self._warnings = spec, list[str]()
        self._runner = Runner(spec, TorchNetwork(model), self._warnings.append)
        self._expected_by = 0.0

    def answer(self, message: bytes | str) -> bytes:
        request, began, horizon = wire.unpack(message), time.monotonic(), self.spec["n_action_steps"]
        n_executed = _whole_number(request, "n_executed", horizon)
        request.setdefault(TASK, request.get("prompt"))  # openpi's word for it
        history = request.get("history", [])
        if not isinstance(history, list):
            raise UsageError("history must be a list of the observations just before this one, oldest first.")
        with our_errors():
            ticks = [read_observation(one, self.spec) for one in [*history, request][-self.spec["n_obs_steps"] :]]
            if any(tick.is_batch for tick in ticks):
                raise UsageError("The observation has a batch axis. Send one robot's, and open a connection for each.")
            is_silent = began > self._expected_by and "n_executed" not in request
            if request.get("reset") is True or is_silent or self._runner.is_another_episode(ticks[-1], n_executed):
                self._runner.reset(_whole_number(request, "seed", None))
            actions = self._runner.chunk(ticks, n_executed)[0, :horizon]
        self._expected_by = time.monotonic() + horizon / (self.spec["fps"] or 10) + _SILENT_SECONDS
        reply = {"actions": actions, "server_timing": {"infer_ms": 1000 * (time.monotonic() - began)}}
        for warning in self._warnings:
            console.warn(warning)
        packed = wire.pack(reply | ({"warnings": "\n".join(self._warnings)} if self._warnings else {}))
        self._warnings.clear()
        return packed


def _whole_number(request: dict[Any, Any], key: str, default: Any) -> Any:
    if key in request and not (isinstance(request[key], int) and request[key] >= 0):
        raise UsageError(f"{key} must be a whole number, from 0.")
    return request.get(key, default)


def _metadata(spec: Spec) -> dict[str, Any]:
    states = {v["key"]: {"dtype": "float32", "shape": [len(v["names"])], "names": v["names"]} for v in spec["states"]}
    cameras = {camera["key"]: {"dtype": "uint8", "shape": [*camera["recorded"], 3]} for camera in spec["cameras"]}
    return {
        "observations": states | cameras,
        "action_names": spec["output"]["names"],
        "action_horizon": spec["n_action_steps"],
        "n_obs_steps": spec["n_obs_steps"],
        "fps": spec["fps"],
        "tasks": spec["tasks"],
    }


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def run_server(config: ServeConfig) -> None:
    key = os.environ.get(KEY_VARIABLE)
    if not (key or _is_loopback(config.host)):
        raise UsageError(
            f"With --host={config.host}, others can reach the policy, so it needs a key. Put a long random one in "
            f"{KEY_VARIABLE}, and give it to the client as api_key."
        )
    device = choose_device(config.policy.device).device
    model = load_model(config.policy.required_path, **config.policy.changes).to(device)
    asyncio.run(_serve(model, describe(model), config, key))


async def _serve(model: VQBeT, spec: Spec, config: ServeConfig, key: str | None) -> None:
    def admit(connection: ServerConnection, request: Request) -> Response | None:
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        given = "".join(request.headers.get_all("Authorization"))
        if key and not hmac.compare_digest(os.fsencode(given), os.fsencode(f"Api-Key {key}")):
            return connection.respond(HTTPStatus.UNAUTHORIZED, f"Give the server's {KEY_VARIABLE} as api_key.\n")
        return None

    async def converse(connection: ServerConnection) -> None:
        session = Session(model, spec)
        try:
            await connection.send(wire.pack(_metadata(spec)))
            async for message in connection:
                try:
                    await connection.send(await asyncio.to_thread(session.answer, message))
                except VQTrainError as error:
                    await connection.send(str(error))  # To openpi's client, a text frame is an error.
        except ConnectionClosed:
            pass

    # A web page always names its origin, so `origins` keeps a browser on this machine from driving the policy.
    options: dict[str, Any] = {"compression": None, "max_size": _LARGEST_MESSAGE, "max_queue": 1, "origins": [None]}
    try:
        server = await serve(converse, config.host, config.port, process_request=admit, **options)
    except OSError as error:
        raise UsageError(
            f"Cannot listen on {config.host}:{config.port}: {error.strerror}. Choose another --port or --host."
        ) from error
    async with server:
        port = next(iter(server.sockets)).getsockname()[1]
        console.say(
            f"Serving on ws://{config.host}:{port}. Execute all {spec['n_action_steps']} actions of each reply."
        )
        await server.serve_forever()
