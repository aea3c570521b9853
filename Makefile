PYTHON ?= python3
DEMO_CHECKPOINT = tests/fixtures/hf-zero3-w8-llama/input/checkpoint-4

.PHONY: demo test quick lint benchmark

demo: .venv-demo/installed
	.venv-demo/bin/ckpt-doctor scan $(DEMO_CHECKPOINT)
	.venv-demo/bin/ckpt-doctor convert $(DEMO_CHECKPOINT) --to hf -o build/demo --force

test: lint
	.venv/bin/pytest --numprocesses 2 --dist loadfile

quick: lint
	.venv/bin/pytest --numprocesses 2 --dist loadfile -m "not slow"

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

benchmark: .venv/installed
	.venv/bin/python -m benchmarks.run build/benchmark
	.venv/bin/python -m benchmarks.remote build/benchmark
	.venv/bin/python -m benchmarks.reshard build/benchmark
	.venv/bin/python -m benchmarks.merge build/benchmark
	.venv/bin/python -m benchmarks.dataset build/benchmark
	.venv/bin/python -m benchmarks.megatron build/benchmark

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	DS_BUILD_OPS=0 .venv/bin/pip install --quiet --editable '.[test]'
	touch $@
