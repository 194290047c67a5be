# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet torch==2.13.0 --editable

.PHONY: demo docs test sklearn-tests lint bench races bench-full sweep gpu wheels

# make demo CSV=cars.csv TARGET=mpg INPUTS="weight horsepower"
demo: .venv/demo
	$(BIN)/python -m xpfit.demo $(if $(CSV),"$(CSV)") $(if $(TARGET),--target "$(TARGET)") \
		$(if $(INPUTS),--inputs $(INPUTS)) $(ARGS)

test: .venv/test
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal -q $(ARGS)

docs: .venv/docs
	rm -rf build/pages && mkdir -p build/pages && cp -R *.md docs examples build/pages
	$(BIN)/zensical build --strict

sklearn-tests: .venv/test
	$(BIN)/pytest -c /dev/null --rootdir .venv -p no:cacheprovider -o pythonpath=$(CURDIR) -p tests.sklearn_swap -q --pyargs \
		$(addprefix sklearn.linear_model.tests.test_,base ridge coordinate_descent sparse_coordinate_descent)

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/test
	$(BIN)/python -m bench $(ARGS)

races: .venv/test .venv/peers
	$(BIN)/python -m bench --races --output output/races $(ARGS)

bench-full: .venv/test .venv/peers
	$(BIN)/python -m bench --full $(ARGS)

sweep: .venv/test
	$(BIN)/python -m bench.sweep $(ARGS)

# make gpu STEPS="smoke convergence" OUT=folder
# It uses the machine's own Python, whose PyTorch and JAX are built for its GPU.
gpu:
	PYTHON=$(PYTHON) .ci/gpu "$(STEPS)" $(ARGS)

wheels:
	$(PYTHON) -m pip download --quiet --only-binary :all: --platform any --no-deps --dest wheels \
		array-api-compat array-api-strict narwhals tqdm threadpoolctl optax absl-py \
		pytest pluggy iniconfig pytest-xdist execnet pytest-benchmark py-cpuinfo2 \
		hypothesis sortedcontainers

.venv/docs: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[docs]"
	touch $@

.venv/demo .venv/test .venv/peers: .venv/%: pyproject.toml | $(BIN)/python
	$(INSTALL) ".[$*]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
