PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: train test lint format

# Flags go in ARGS: make train ARGS="--dataset.root=my_dataset"
train: $(VENV)/.installed
	$(BIN)/vqtrain --policy.device=auto $(ARGS)

test: $(VENV)/.installed-all
	$(BIN)/pytest --numprocesses=2 --dist=worksteal $(ARGS)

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
	$(BIN)/pip install --constraint constraints.txt --editable '.[pusht,tensorboard,wandb,onnx,dev]'
	touch $(VENV)/.installed $@
