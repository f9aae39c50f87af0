# make        build the library and the `fovea` command
# make run    build, then check and time attention on the best device present
# make test   build everything, and run the C and the Python tests
# make lint   run the formatters' checks, the linters and the type checker
# make dist   build a source package, and from it a manylinux wheel for every GPU, into dist/
#
# Tools that the machine already has are used, so nothing is downloaded. The others go into .venv.

BUILD ?= build
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
CMAKE_FLAGS ?=
DIST ?= dist
VENV := $(CURDIR)/.venv

# $(call python_with,a b): python3 if it has those modules, else the virtual environment's.
HAS_MODULES := import importlib.util as u, sys; assert all(map(u.find_spec, sys.argv[1:])); print(sys.executable)
python_with = $(or $(shell python3 -c '$(HAS_MODULES)' $(1) 2>/dev/null),$(VENV)/bin/python)
# $(call set_up,program): a prerequisite that installs the requirements, if the program is among them.
set_up = $(if $(filter $(VENV)/%,$(1)),$(VENV)/installed)

TEST_PYTHON := $(or $(PYTHON),$(call python_with,numpy pytest torch))
LINT_PYTHON := $(or $(PYTHON),$(call python_with,mypy numpy ruff scikit_build_core torch transformers))
CMAKE_IS_RECENT := cmake --version 2>/dev/null | grep -qE 'version (3\.(2[2-9]|[3-9][0-9])|[4-9])'
CMAKE := $(shell $(CMAKE_IS_RECENT) && command -v cmake || echo $(VENV)/bin/cmake)
CLANG_FORMAT ?= $(or $(shell command -v clang-format-14),clang-format)
CLANG_TIDY ?= $(or $(shell command -v clang-tidy-14),clang-tidy)

C_FILES = $(shell find cli examples ggml include python reference src tests -name target -prune -o -name '*.[ch]' -print)
CONFIGURE = $(CMAKE) -S . -DFOVEA_TESTS=ON $(CMAKE_FLAGS)
MAKEFLAGS += --no-print-directory

.PHONY: all run test test-build test-c test-python lint lint-includes lint-format lint-tidy lint-python format dist clean

all: | $(CMAKE)
	@$(CONFIGURE) -B $(BUILD) $(ONLY_RUNNABLE)
	@$(CMAKE) --build $(BUILD) --parallel $(JOBS) --target fovea_cli fovea_static

# Without a GPU this does not wait for the GPU kernels, but it keeps those of an earlier build.
run: ONLY_RUNNABLE = $(if $(wildcard $(BUILD)/kernels/*.fatbin),,-DFOVEA_ONLY_RUNNABLE=ON)
run: all
	$(BUILD)/fovea info
	$(BUILD)/fovea check
	$(BUILD)/fovea bench --causal

test: test-c test-python

test-build: $(call set_up,$(TEST_PYTHON)) | $(CMAKE)
	@$(CONFIGURE) -B $(BUILD) -DPython_EXECUTABLE=$(TEST_PYTHON)
	@$(CMAKE) --build $(BUILD) --parallel $(JOBS)

test-c: test-build
	OMP_WAIT_POLICY=passive $(dir $(CMAKE))ctest --test-dir $(BUILD) --parallel $(JOBS) --timeout 1200 \
	    --output-on-failure $(CTEST_FLAGS)

test-python: test-build
	PYTHONPATH=$(abspath $(BUILD))/python $(TEST_PYTHON) -m pytest -rs $(PYTEST_FLAGS)

lint: lint-includes lint-format lint-python lint-tidy

lint-includes:
	@tests/includes.sh

lint-format:
	@$(CLANG_FORMAT) --dry-run --Werror $(C_FILES)

lint-python: $(call set_up,$(LINT_PYTHON))
	$(LINT_PYTHON) -m ruff check .
	$(LINT_PYTHON) -m ruff format --check .
	$(LINT_PYTHON) -m mypy

# clang-tidy reads the kernels as the simulator compiles them.
lint-tidy: | $(CMAKE)
	@$(CONFIGURE) -B $(BUILD)/tidy -DFOVEA_CUDA=OFF -DFOVEA_KERNELS=sample --log-level=WARNING
	@sed -n 's/^ *"file": "\(.*\.c\)".*/\1/p' $(BUILD)/tidy/compile_commands.json | sort -u | \
	    xargs -d '\n' -n 1 -P $(JOBS) $(CLANG_TIDY) -p $(BUILD)/tidy --config-file=.clang-tidy --quiet

format: $(call set_up,$(LINT_PYTHON))
	@$(CLANG_FORMAT) -i $(C_FILES)
	$(LINT_PYTHON) -m ruff format .

# An isolated build downloads its tools in any case, so these have an environment of their own.
dist: TOOLS = $(abspath $(BUILD))/dist-tools
dist: STAGE = $(BUILD)/dist
dist:
	rm -rf $(STAGE)
	python3 -m venv $(TOOLS)
	$(TOOLS)/bin/pip install --quiet auditwheel build patchelf
	CMAKE_ARGS="-DFOVEA_CUDA_ARCHITECTURES=all $(CMAKE_FLAGS)" $(TOOLS)/bin/python -m build --outdir $(STAGE)
	PATH="$(TOOLS)/bin:$$PATH" auditwheel repair --wheel-dir $(DIST) $(STAGE)/*.whl
	cp $(STAGE)/*.tar.gz $(DIST)

clean:
	rm -rf $(BUILD)

$(VENV)/bin/pip:
	python3 -m venv $(VENV)

$(VENV)/bin/cmake: | $(VENV)/bin/pip
	$(VENV)/bin/pip install 'cmake>=3.22'

$(VENV)/installed: tests/requirements.txt | $(VENV)/bin/pip
	$(VENV)/bin/pip install -r $<
	touch $@
