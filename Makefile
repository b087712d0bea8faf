PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-slow gpu-check serving-check

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/rlhf run quickstart ppo.kl_target=12 ppo.max_steps=12 ppo.lora=true

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow"

test-slow: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m slow

gpu-check: install
	ACCELERATE_USE_CPU=false $(BIN)/pytest tests/test_device.py
	$(BIN)/python -m benchmarks.training random-135m random-500m random-1.5b

serving-check: install
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[gguf]"
	$(BIN)/pytest -s tests/serving_check.py
