import importlib
import io
import sys
from fractions import Fraction

import av
import h5py
import numpy as np
import pytest
from PIL import Image

from vqtrain import Policy, export_policy
from vqtrain.config.parsing import to_plain
from vqtrain.control.server import _metadata
from vqtrain.errors import UsageError
from vqtrain.runtime.inputs import read_observation

from support import CAMERA, archives, edit_json, edit_table, frames_of, load, tiny, write_dataset
from support.recordings import episodes_in

KEY, N_ROWS = "observation.images.depth", 12
CODES = {
    "video.depth_min": 0.01,
    "video.depth_max": 10.0,
    "video.shift": 3.5,
    "video.use_log": True,
    "depth_unit": "mm",
}


def millimetres(row):
    """A slope from 300 to 900, a box that moves, and a corner without a reading."""
    depths = np.tile(np.linspace(300, 900, 48), (32, 1))
    depths[10:20, row : row + 8], depths[:2, :2] = 250 + row, 0
    return depths.astype(np.uint16)


def as_file(depths, kind):
    content = io.BytesIO()
    Image.fromarray(depths).save(content, kind)
    return {"bytes": content.getvalue(), "path": None}


def declare(root, feature):
    edit_json(root / "meta/info.json", lambda info: info["features"].update({KEY: {"shape": [32, 48, 1]} | feature}))
    return root


def in_a_column(cell, dtype="image"):
    def write(root):
        table = write_dataset(root, [N_ROWS]) / "data/chunk-000/file-000.parquet"
        edit_table(table, lambda columns: columns.update({KEY: [cell(millimetres(row)) for row in range(N_ROWS)]}))
        return declare(root, {"dtype": dtype})

    return write


def in_a_video(root, is_logarithmic=True):
    path = write_dataset(root, [N_ROWS], "v2.1") / f"videos/chunk-000/{KEY}/episode_000000.mp4"
    path.parent.mkdir()
    scale = (lambda metres: np.log(metres + 3.5)) if is_logarithmic else (lambda metres: metres)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx265", Fraction(10), {"x265-params": "lossless=1:log-level=none:pools=none"})
        stream.height, stream.width, stream.pix_fmt = 32, 48, "gray12le"
        for row in range(N_ROWS):
            shares = (scale(millimetres(row) / 1000) - scale(0.01)) / (scale(10) - scale(0.01))
            codes = (4095 * shares).round().clip(min=0).astype(np.uint16)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(codes, format="gray12le")))
        container.mux(stream.encode(None))
    return declare(root, {"dtype": "video", "info": CODES | {"is_depth_map": True, "video.use_log": is_logarithmic}})


# Each with how many of its units make a millimetre.
FORMS = {
    "16-bit TIFF": (in_a_column(lambda depths: as_file(depths, "TIFF")), 1),
    "16-bit PNG": (in_a_column(lambda depths: as_file(depths, "PNG")), 1),
    "float TIFF": (in_a_column(lambda depths: as_file(np.float32(depths / 500), "TIFF")), 1 / 500),
    "array": (in_a_column(lambda depths: depths[..., None].tolist(), "uint16"), 1),
    "array with NaN": (in_a_column(lambda d: np.where(d, d / 1000, np.nan).tolist(), "float32"), 1 / 1000),
    "12-bit video": (in_a_video, 1),
    "12-bit video, in even steps": (lambda root: in_a_video(root, is_logarithmic=False), 1),
}


@pytest.mark.parametrize("form", FORMS)
def test_depth_is_left_out_unless_chosen_and_then_scaled_as_on_the_robot(tmp_path, form):
    write, unit = FORMS[form]
    assert [camera.key for camera in load(write(tmp_path)).cameras] == [CAMERA]
    dataset = load(tmp_path, camera_keys=[KEY])
    (camera,), (levels,) = dataset.cameras, frames_of(dataset)
    nearest, farthest = np.array(camera.depth_range) / unit
    assert 170 < nearest <= 251 and 890 <= farthest < 980
    true = np.stack([millimetres(row) for row in range(N_ROWS)])
    np.testing.assert_allclose(levels[..., 0], np.interp(true, (nearest, farthest), (1, 255)) * (true > 0), atol=1.1)
    tick = read_observation({KEY: true * float(unit)}, {"states": [], "cameras": [to_plain(camera)], "tasks": []})
    np.testing.assert_allclose(tick.images[0], levels, atol=1)


@pytest.mark.slow
def test_depth_in_hdf5(tmp_path):
    for path in archives.write_act(tmp_path).iterdir():
        with h5py.File(path, "a") as file:
            file["observations/depth/top"] = [millimetres(row) for row in range(len(file["action"]))]
    assert [camera.key for camera in load(tmp_path, fps=50).cameras] == [CAMERA]
    assert len(np.unique(frames_of(load(tmp_path, fps=50, camera_keys=["depth/top"]))[0])) > 48


@pytest.mark.slow
def test_a_policy_and_its_export_take_raw_depth_and_refuse_other_units(tmp_path, cli, monkeypatch):
    cli(*tiny(in_a_video(tmp_path / "data"), "run"), f"--dataset.camera_keys=[{CAMERA},{KEY}]")
    export_policy("run", format="onnx", output_dir="export")
    monkeypatch.syspath_prepend("export")
    monkeypatch.delitem(sys.modules, "onnx_policy", raising=False)
    policies = (
        Policy.from_pretrained("run", force=True, record="robot_runs"),
        importlib.import_module("onnx_policy").OnnxPolicy("export", force=True),
    )
    seen = {"observation.state": np.zeros(3), CAMERA: np.full((32, 48, 3), 90, np.uint8), KEY: millimetres(3)}
    for policy in policies:
        policy.reset(seed=0)
    np.testing.assert_allclose(*(policy.select_action(seen) for policy in policies), atol=1e-2)
    announced = _metadata(policies[0].spec)["observations"][KEY]
    policies[1].select_action(seen | {KEY: millimetres(3).reshape(announced["shape"]).astype(announced["dtype"])})
    for wrong, told in ((millimetres(3) / 1000, "depths are about 0.5"), (seen[CAMERA], "takes a depth map")):
        with pytest.raises(UsageError, match=told):
            policies[0].select_action(seen | {KEY: wrong})
    policies[0].close()
    [recorded] = episodes_in()[0].images(KEY)
    np.testing.assert_allclose(recorded[..., 0], millimetres(3).squeeze(), rtol=0.03)
