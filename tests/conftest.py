import os
import sys
from pathlib import Path

# Before torch and the Hub's client read them. One thread makes results repeat between processes.
os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", SDL_VIDEODRIVER="dummy", HF_ENDPOINT="http://127.0.0.1:9")
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"

import pytest
from hypothesis import settings

from support import arm, tiny, write_dataset
from support.hub import serving

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_homes(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    os.environ.update(VQTRAIN_CACHE=str(home / "cache"), HF_LEROBOT_HOME=str(home / "lerobot"))


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VQTRAIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("VQTRAIN_TEST_DATA"):
        pytest.skip("VQTRAIN_TEST_DATA does not name the folder of real datasets")
    return Path(os.environ["VQTRAIN_TEST_DATA"])


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """A small dataset with one camera. Tests must not change it."""
    return write_dataset(tmp_path_factory.mktemp("toy") / "data", lengths=[12, 9, 14, 11, 10])


@pytest.fixture
def cli(capsys):
    """Run the command in this process. Asserts the exit status, and returns what was printed."""
    from vqtrain.cli.main import main

    def run(*arguments, status=0):
        capsys.readouterr()
        found = main([str(argument) for argument in arguments])
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return run


@pytest.fixture(autouse=True)
def _quick_report(request, monkeypatch):
    """A run only warns of a broken report, but a test fails. Plots are slow, so they need the `report` fixture."""
    from vqtrain.evaluation.report import Report

    def strictly(*arguments, page=Report._page):
        try:
            return page(*arguments)
        except Exception as error:
            pytest.fail(f"The report failed: {error!r}")

    monkeypatch.setattr(Report, "_page", strictly)
    for plot in () if "report" in request.fixturenames else ("curves", "codes", "predictions"):
        monkeypatch.setattr(f"vqtrain.evaluation.pictures.{plot}", lambda *arguments: [])


@pytest.fixture
def report():
    pass


@pytest.fixture
def hub(tmp_path, monkeypatch, empty_cache):
    """The real client, in this process, pointed at a server on loopback."""
    from huggingface_hub import constants, hf_api

    with serving() as server:
        changes = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_TOKEN_PATH": str(tmp_path / "token"),
        }
        for name, value in changes.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield server


@pytest.fixture(scope="session")
def reaching(tmp_path_factory):
    """Clean demonstrations of the lagging arm, and a run on them. Tests must change neither."""
    from vqtrain.cli.main import main

    folder = tmp_path_factory.mktemp("reaching")
    root, run = arm.write_reaches(folder / "data"), folder / "run"
    assert main([f"--dataset.root={root}", f"--output_dir={run}", *arm.QUICK]) == 0
    return root, run


@pytest.fixture(scope="session")
def watching(toy, tmp_path_factory):
    """A barely trained run with a camera. Tests must not change it."""
    from vqtrain.cli.main import main

    run = tmp_path_factory.mktemp("watching") / "run"
    assert main([*tiny(toy, run), "--eval_steps=0"]) == 0
    return run
