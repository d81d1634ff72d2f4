"""`vqtrain serve`: a policy behind openpi's websocket protocol."""

import asyncio
import hmac
import ipaddress
import os
import signal
from http import HTTPStatus
from typing import Any

from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

from vqtrain import console
from vqtrain.config.commands import ServeConfig
from vqtrain.control import wire
from vqtrain.control.description import describe
from vqtrain.control.session import Session
from vqtrain.device import device_for_a_robot
from vqtrain.errors import UsageError, VQTrainError
from vqtrain.policy.model import VQBeT
from vqtrain.policy.weights import load_model
from vqtrain.registry import discover
from vqtrain.runtime.runner import Options
from vqtrain.runtime.spec import Spec

KEY_VARIABLE = "VQTRAIN_API_KEY"
_LARGEST_MESSAGE = 64 * 2**20


def _metadata(spec: Spec) -> dict[str, Any]:
    states = {v["key"]: {"dtype": "float32", "shape": [len(v["names"])], "names": v["names"]} for v in spec["states"]}
    cameras = {
        camera["key"]: {
            "dtype": "float32" if camera["depth_range"] else "uint8",
            "shape": [*camera["recorded"], 1 if camera["depth_range"] else 3],
            "smallest": min(camera["recorded"], camera["resized"]),
        }
        for camera in spec["cameras"]
    }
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
            f"With --host={config.host}, others can reach the policy, so it needs a key. Put a long random key in "
            f"{KEY_VARIABLE}, and give it to the client as api_key."
        )
    discover(config.discover_packages_path)
    device = device_for_a_robot(config.policy.device)
    model = load_model(config.policy.required_path, **config.policy.changes).to(device)
    if config.record:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the running episodes are saved.
    asyncio.run(_serve(model, describe(model), config, key))


async def _serve(model: VQBeT, spec: Spec, config: ServeConfig, key: str | None) -> None:
    options = Options(force=config.policy.force, hold_still=config.policy.hold_still)
    Session(model, spec, options, config.record).close()  # Refuses unsupported options before any client connects.

    def admit(connection: ServerConnection, request: Request) -> Response | None:
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        given = "".join(request.headers.get_all("Authorization"))
        if key and not hmac.compare_digest(os.fsencode(given), os.fsencode(f"Api-Key {key}")):
            return connection.respond(HTTPStatus.UNAUTHORIZED, f"Give the server's {KEY_VARIABLE} as api_key.\n")
        return None

    def new_session() -> Session:
        try:
            return Session(model, spec, options, config.record)
        except UsageError as error:
            console.warn(f"This client is not recorded. {error}")
            return Session(model, spec, options)

    async def converse(connection: ServerConnection) -> None:
        session = await asyncio.to_thread(new_session)
        try:
            await connection.send(wire.pack(_metadata(spec)))
            async for message in connection:
                try:
                    await connection.send(await asyncio.to_thread(session.answer, message))
                except VQTrainError as error:
                    await connection.send(str(error))  # To openpi's client, a text frame is an error.
        except ConnectionClosed:
            pass
        finally:
            await asyncio.to_thread(session.close)

    # A web page always names its origin, so `origins` keeps a browser on this machine from driving the policy.
    settings: dict[str, Any] = {"compression": None, "max_size": _LARGEST_MESSAGE, "max_queue": 1, "origins": [None]}
    try:
        server = await serve(converse, config.host, config.port, process_request=admit, **settings)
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
