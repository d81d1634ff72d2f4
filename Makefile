PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

# LeRobot 0.7.1 needs Python 3.12, and its own versions of torch and the rest.
LEROBOT_PYTHON ?= python3.12
LEROBOT_VENV ?= .venv-lerobot
# openpi's client needs NumPy 1.
OPENPI_VENV := $(VENV)/openpi
# ROS publishes no wheels, so the node is tested with a third party's build of it.
ROS_VENV := $(VENV)/ros
LOWEST_VENV ?= .venv-lowest
WINDOWS_HOME ?= .venv-windows
EXTRAS := pusht,aloha,metaworld,so101,hdf5,zarr,lance,ros,serve,view,tensorboard,wandb,trackio,onnx

# The tests never reach the Hub, so the default encoder's weights are put in its cache first.
FETCH_WEIGHTS := -c "from vqtrain import hub; from vqtrain.policy.frozen_backbone import HUB_ID; hub.download_file(HUB_ID, 'model.safetensors')"

.PHONY: train test test-quick test-lowest test-lerobot test-windows suite bench gpu-check lint format with-lerobot

# Flags go in ARGS: make train ARGS="--dataset.root=my_dataset"
train: $(VENV)/.installed
	$(BIN)/vqtrain --policy.device=auto $(ARGS)

test: $(VENV)/.installed-all $(OPENPI_VENV)/.installed $(ROS_VENV)/.installed
	$(BIN)/python $(FETCH_WEIGHTS)
	VQTRAIN_OPENPI_PYTHON=$(abspath $(OPENPI_VENV))/bin/python VQTRAIN_ROS_PYTHON=$(abspath $(ROS_VENV))/bin/python \
		$(BIN)/pytest --numprocesses=2 --dist=worksteal $(ARGS)

test-quick: $(VENV)/.installed-all
	$(BIN)/python $(FETCH_WEIGHTS)
	$(BIN)/pytest --numprocesses=2 --dist=worksteal -m 'not slow' $(ARGS)

test-lowest: $(LOWEST_VENV)/.installed
	$(LOWEST_VENV)/bin/python $(FETCH_WEIGHTS)
	$(LOWEST_VENV)/bin/pytest --numprocesses=2 --dist=worksteal $(ARGS)

test-lerobot: with-lerobot
	$(LEROBOT_VENV)/bin/python $(FETCH_WEIGHTS)
	$(LEROBOT_VENV)/bin/pytest tests/with_lerobot $(ARGS)

test-windows: $(VENV)/.installed
	$(BIN)/python $(FETCH_WEIGHTS)
	scripts/windows/wine.sh $(WINDOWS_HOME) scripts/windows/check.py

suite: $(VENV)/.installed-all
	$(BIN)/python scripts/suite/run.py $(ARGS)

bench: with-lerobot
	$(LEROBOT_VENV)/bin/python scripts/bench/run.py $(ARGS)

# Installs nothing, so that it works without a network: it takes .venv if there is one, else PYTHON.
DEVICE ?= auto
gpu-check:
	PYTHONPATH=src $(or $(wildcard $(BIN)/python),$(PYTHON)) scripts/gpu_check.py --device=$(DEVICE) $(ARGS)

lint: $(VENV)/.installed-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(VENV)/.installed-all
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

$(VENV)/.installed-all: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable '.[$(EXTRAS),dev]'
	touch $(VENV)/.installed $@

# The lowest versions that pyproject.toml allows, which uv can choose and pip cannot.
$(LOWEST_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST_VENV)
	$(LOWEST_VENV)/bin/pip install uv hypothesis playwright pytest pytest-xdist
	$(LOWEST_VENV)/bin/uv pip install --python $(LOWEST_VENV) --resolution lowest-direct --editable '.[$(EXTRAS)]'
	touch $@

$(OPENPI_VENV)/.installed: | $(BIN)/pip
	$(PYTHON) -m venv $(OPENPI_VENV)
	$(OPENPI_VENV)/bin/pip install openpi-client==0.1.2 typing_extensions
	touch $@

$(ROS_VENV)/.installed: | $(BIN)/pip
	$(PYTHON) -m venv $(ROS_VENV)
	$(ROS_VENV)/bin/pip install --constraint constraints.txt 'ros-rclpy[fastrtps]==9.1.2' onnxruntime pillow \
		ros-diagnostic-msgs ros-geometry-msgs ros-sensor-msgs ros-std-srvs ros-trajectory-msgs \
		|| echo "There is no ROS build for this system, so the node's tests are skipped."
	touch $@

# A wheel of this checkout, installed beside LeRobot.
with-lerobot: $(LEROBOT_VENV)/.installed
	$(LEROBOT_VENV)/bin/pip install --quiet --no-deps --force-reinstall .

$(LEROBOT_VENV)/.installed: pyproject.toml
	test -d $(LEROBOT_VENV) || $(LEROBOT_PYTHON) -m venv $(LEROBOT_VENV) \
		|| { echo "LeRobot needs Python 3.12. Name one with LEROBOT_PYTHON=PATH." >&2; exit 1; }
	$(LEROBOT_VENV)/bin/pip install 'lerobot[training,pusht,remote]==0.7.1' '.[so101]' pytest hypothesis
	touch $@
