# Every target first builds .venv. With PYTHON=…, that environment is used as it stands and nothing is installed.
ifeq ($(origin PYTHON), undefined)
PYTHON := $(CURDIR)/.venv/bin/python
ENVIRONMENT := .venv/installed
endif

# The checkout's own packages come first, also where they are not installed.
export PYTHONPATH := $(CURDIR):$(CURDIR)/kernels$(if $(PYTHONPATH),:$(PYTHONPATH))

# Modules are byte-compiled on first import, not at installation, so the bytecode must be cached.
unexport PYTHONDONTWRITEBYTECODE

HTRKIT := "$(PYTHON)" -m htrkit

.PHONY: builtin install demo test lint pytest bench gpu-check detector

install: $(ENVIRONMENT)

.venv/installed: pyproject.toml
	python3 -m venv .venv
	.venv/bin/python -m pip install --quiet --no-compile torch==2.13.0 --editable '.[dev,bench]'
	touch $@

demo: $(ENVIRONMENT)
	$(HTRKIT) render --lang fr --lines 5000 --family Delius --family Kalam --family "Indie Flower" -o demo/data/french
	$(HTRKIT) pretrain mae demo/data/french --size tiny --minutes 1.2 -o demo/runs/mae
	$(HTRKIT) probe demo/runs/mae demo/data/french --labels 2000 --minutes 0.3 -o demo/runs/probe-mae
	$(HTRKIT) probe random demo/data/french --size tiny --labels 2000 --minutes 0.3 -o demo/runs/probe-random
	$(HTRKIT) report demo/runs

test: $(ENVIRONMENT)
	$(MAKE) --jobs=2 lint pytest

lint: $(ENVIRONMENT)
	"$(PYTHON)" -m ruff check .
	"$(PYTHON)" -m ruff format --check .
	"$(PYTHON)" -m mypy
	"$(PYTHON)" -c 'import importlinter.cli as cli; cli.lint_imports_command()'

pytest: $(ENVIRONMENT)
	"$(PYTHON)" -m pytest -n 2

bench: $(ENVIRONMENT)
	"$(PYTHON)" -m benchmarks bench

# Retrain the built-in line detector: make detector PAGES=DIRECTORY
DETECTOR_OPTIONS ?= --size small --steps 4000
detector: $(ENVIRONMENT)
	$(HTRKIT) train-detector "$(or $(PAGES),$(error set PAGES to a directory of ALTO or PAGE files))" --init random $(DETECTOR_OPTIONS) -o runs/builtin-detector
	cp runs/builtin-detector/weights.safetensors htrkit/pretrained/detector.safetensors

# Retrain the built-in recognizer: make builtin SOURCES=DIRECTORY FONTS=DIRECTORY (see docs/builtin.md)
RECIPE := "$(PYTHON)" -m recipes.builtin
HELD_OUT := htromance-french,fr-copiste,tuebingen,peraire,htrogene-occitan
builtin: $(ENVIRONMENT)
	$(RECIPE) prepare "$(or $(SOURCES),$(error set SOURCES))" "$(or $(FONTS),$(error set FONTS))" data/builtin
	$(RECIPE) train data/builtin runs/builtin-held-out --steps 7200 --exclude $(HELD_OUT)
	$(RECIPE) train data/builtin runs/builtin-all --steps 650 --init runs/builtin-held-out/weights.safetensors
	$(RECIPE) install data/builtin runs/builtin-all/weights.safetensors

gpu-check: $(ENVIRONMENT)
	"$(PYTHON)" -m benchmarks gpu-check
