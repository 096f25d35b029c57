PYTHON ?= python3
BIN := .venv/bin
# uv finds or fetches the Python in .python-version. If it is not installed, PYTHON installs it.
UV := $(or $(shell command -v uv),.uv/bin/uv)
# JAX is installed for the accelerator that is present; EXTRAS=dev leaves it out. CUDA 13 needs
# driver 580 and compute capability 7.5. A TPU is /dev/accel0, or from v5 a VFIO device of Google's.
GPU := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
  | awk -F, '/^[0-9]/ { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? ",cuda" : ",cuda12"; exit }')
TPU := $(shell (test -e /dev/accel0 || grep -qs 0x1ae0 /sys/bus/pci/drivers/vfio-pci/*/vendor) \
  && echo ,tpu)
EXTRAS ?= dev$(or $(GPU),$(TPU))
INSTALLED := .venv/installed-$(EXTRAS)
# These are installed without their own requirements, which their extras replace.
COMMA := ,
NO_DEPS_ogbench := ogbench dm-control
NO_DEPS_pusht := gym-pusht
NO_DEPS := $(strip $(foreach extra,$(subst $(COMMA), ,$(EXTRAS)),$(NO_DEPS_$(extra))))
INSTALL := $(UV) pip install --quiet --compile-bytecode --python $(BIN)/python \
  --constraint constraints.txt

# Reordering would leave the guide's one long test to the end, with a core idle beside it.
PYTEST := $(BIN)/python -m pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder

.PHONY: run install test test-all lint docs

run: $(INSTALLED)
	$(BIN)/python -m dt_jax.main --config=configs/pdt_walker.py $(ARGS)

install: $(INSTALLED)

test: $(INSTALLED)
	$(PYTEST) -m "not slow" $(ARGS)

test-all: test
	$(PYTEST) -m slow $(ARGS)

lint: $(INSTALLED) .venv/numpy-stubs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A warning, such as a broken link, fails the build.
docs: $(INSTALLED)
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/docs

$(INSTALLED): pyproject.toml constraints.txt .python-version | $(UV)
	$(BIN)/python --version 2>/dev/null | grep -qF "Python $$(cat .python-version)." \
	  || $(UV) venv --quiet --clear --seed .venv
	$(INSTALL) --editable ".[$(EXTRAS)]"
	$(if $(NO_DEPS),$(INSTALL) --no-deps $(NO_DEPS))
	touch $@

# mypy 2.5 takes minutes on a single nested expression under NumPy 2.6's overloads, so it reads the
# previous release's type stubs. No code runs with that release.
.venv/numpy-stubs: | $(INSTALLED)
	$(UV) pip install --quiet --python $(BIN)/python --target $@ numpy==2.5.5

# From another directory, since pyenv fails in this one if it lacks the Python in .python-version.
.uv/bin/uv:
	cd / && $(PYTHON) -m venv "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet uv
