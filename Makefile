# Every target sets up what it needs, starting from a fresh Linux machine. `make` lists them.

PYTHON ?= python3
VENV ?= .venv
WERROR ?= -Werror
# Passed on by `demo` and the targets that test, as in `make demo ARGS="--steps 50"`.
ARGS ?=

BIN := $(VENV)/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: help demo test test-fast campaigns frameworks lint lint-tools lint-python lint-c \
        check-gcc8 format ptx bench wheel wheel-check develop clean FORCE
.DELETE_ON_ERROR:
.SUFFIXES:

help:
	@echo 'make demo         Fine-tune distilgpt2 under a budget that forces swap'
	@echo 'make test         Run the Python and C tests'
	@echo 'make test-fast    Run the unit and behaviour tests that start no process'
	@echo 'make campaigns    Run the long fault, kill and soak campaigns'
	@echo 'make frameworks   Install LLaMA-Factory, ms-swift, axolotl and DeepSpeed, and train with each'
	@echo 'make lint         Run ruff, mypy, clang-format and clang-tidy'
	@echo 'make check-gcc8   Compile the core with GCC 8, which micromamba installs'
	@echo 'make format       Apply ruff and clang-format'
	@echo 'make ptx          Compile the GPU kernels again, after a change in csrc/kernels'
	@echo 'make bench        Build build/fastoffload-bench, which needs no Python'
	@echo 'make wheel        Build an sdist and a wheel that carries liburing and libnuma, in dist/'
	@echo 'make wheel-check  Build them, and try the wheel on a bare system and on older CPUs'
	@echo 'make develop      Only install into $(VENV), editable'
	@echo 'make clean        Delete what was built, but not $(VENV)'

# ---- Sources -------------------------------------------------------------------------------------

BINDING_SOURCES := $(wildcard csrc/binding/*.c)
CORE_SOURCES := $(filter-out $(BINDING_SOURCES),$(wildcard csrc/*/*.c))
BENCH_SOURCES := $(wildcard bench/*.c)
TEST_SOURCES := $(wildcard tests/c/*.c)
SUPPORT_SOURCES := $(wildcard tests/c/support/*.c)
HEADERS := $(wildcard include/*.h csrc/*/*.h bench/*.h)
PTX := csrc/kernels/gpu.ptx
C_SOURCES := $(CORE_SOURCES) $(BINDING_SOURCES) $(BENCH_SOURCES) $(TEST_SOURCES) $(SUPPORT_SOURCES)
C_FILES := $(C_SOURCES) $(HEADERS) $(wildcard tests/c/*.h tests/c/support/*.h scripts/probes/*.c)

# ---- Environment ---------------------------------------------------------------------------------

# The quoted items of a one-line array in pyproject.toml, so that versions are stated only there.
requirements = $(shell sed -n '/^$(1) = \[/{s/^[^[]*\[//; s/\]$$//; s/", /" /g; p}' pyproject.toml)

SYSTEM_PACKAGES := build/system-packages
$(SYSTEM_PACKAGES): scripts/install_system_packages.sh
	@CC='$(CC)' PYTHON='$(PYTHON)' $<
	@mkdir -p $(@D) && touch $@

$(BIN)/pip: | $(SYSTEM_PACKAGES)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' || { \
	    echo '$(PYTHON) is not Python 3.10 or later. Name one: make PYTHON=python3.12' >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/dependencies.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python scripts/install_torch.py --reuse-from $(PYTHON)
	$(PIP_INSTALL) $(call requirements,dependencies) \
	    $(filter "setuptools%,$(call requirements,requires)) wheel
	@touch $@

# peft depends on torch, so it waits for the right build of that.
$(VENV)/test.installed: | $(VENV)/dependencies.installed
$(VENV)/%.installed: pyproject.toml | $(BIN)/pip
	$(PIP_INSTALL) $(call requirements,$*)
	@touch $@

# Kept out of site-packages, where it would overwrite files of torch's own CUDA packages.
CUDA_PACKAGE := $(VENV)/cuda-header
PACKAGED_CUDA_H := $(CUDA_PACKAGE)/nvidia/cuda_runtime/include/cuda.h
$(PACKAGED_CUDA_H): | $(BIN)/pip
	$(PIP_INSTALL) --no-deps --upgrade --target $(CUDA_PACKAGE) \
	    $(filter "nvidia%,$(call requirements,requires))

# The macros and libraries that this machine supports. The file is rewritten only when they change.
# Asking for one file under build/, as the tests do, installs nothing on the system.
FEATURES := build/features
$(FEATURES): FORCE | $(if $(filter build/%,$(MAKECMDGOALS)),,$(SYSTEM_PACKAGES))
	@mkdir -p $(@D)
	@found=$$(CC='$(CC)' CFLAGS='$(CPPFLAGS) $(CFLAGS) $(LDFLAGS)' scripts/probe_features.sh); \
	    [ -e $@ ] && [ "$$found" = "$$(cat $@)" ] || echo "$$found" > $@

EXTENSION := python/fastoffload/_native.abi3.so
$(EXTENSION): $(CORE_SOURCES) $(BINDING_SOURCES) $(BENCH_SOURCES) $(HEADERS) $(PTX) setup.py \
              $(FEATURES) $(VENV)/dependencies.installed | $(PACKAGED_CUDA_H)
	PYTHONPATH=$(abspath $(CUDA_PACKAGE)) $(PIP_INSTALL) --no-deps --no-build-isolation --editable .
	@touch $@

develop: $(EXTENSION)

# ---- The core without Python ---------------------------------------------------------------------

# SANITIZE=address,undefined builds into build/address-undefined.
comma := ,
OUT := build$(if $(SANITIZE),/$(subst $(comma),-,$(SANITIZE)))
SANITIZE_FLAGS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all \
                                   -fno-omit-frame-pointer)

# Any cuda.h that is already here will do, so that a machine with no network can build.
CUDA_H := $(firstword $(wildcard $(PACKAGED_CUDA_H) \
              $(VENV)/lib/python*/site-packages/nvidia/cuda_runtime/include/cuda.h \
              $(or $(CUDA_HOME),/usr/local/cuda)/include/cuda.h) $(PACKAGED_CUDA_H))

# The same as in setup.py, which gives the reasons.
COMPILE_FLAGS := -std=c11 -O3 -g1 -D_GNU_SOURCE -ffp-contract=off -fno-math-errno \
                 -fvisibility=hidden -pthread -Wall -Wextra
PREPROCESS_FLAGS = -Iinclude -Icsrc -isystem $(dir $(CUDA_H)) \
                   $(filter -D%,$(shell cat $(FEATURES))) $(CPPFLAGS)
LINK = $(CC) -pthread $(SANITIZE_FLAGS) $(CFLAGS) $(LDFLAGS) -o $@ $^ \
       $(filter -l%,$(shell cat $(FEATURES))) -lm -ldl

objects = $(patsubst %.c,$(OUT)/obj/%.o,$(1))
.SECONDARY: $(call objects,$(TEST_SOURCES) $(SUPPORT_SOURCES) $(BENCH_SOURCES))

$(OUT)/obj/%.o: %.c $(FEATURES) Makefile | $(if $(wildcard $(CUDA_H)),,$(CUDA_H))
	@mkdir -p $(@D)
	$(CC) $(PREPROCESS_FLAGS) $(COMPILE_FLAGS) $(WERROR) $(SANITIZE_FLAGS) $(CFLAGS) \
	    -MMD -MP -c -o $@ $<

$(call objects,csrc/kernels/launch.c): $(PTX)

$(OUT)/libfastoffload.a: $(call objects,$(CORE_SOURCES))
	@rm -f $@
	$(AR) rcs $@ $^

$(OUT)/fastoffload-bench: $(call objects,$(BENCH_SOURCES)) $(OUT)/libfastoffload.a
	$(LINK)

# The linker takes from the archive only what is still undefined, so fake_os.c replaces os_linux.c.
$(OUT)/tests/%: $(call objects,tests/c/%.c $(SUPPORT_SOURCES)) $(OUT)/libfastoffload.a
	@mkdir -p $(@D)
	$(LINK)

-include $(wildcard $(patsubst %.c,$(OUT)/obj/%.d,$(C_SOURCES)))

# ---- Commands ------------------------------------------------------------------------------------

demo: $(EXTENSION)
	$(BIN)/fastoffload demo $(ARGS)

# A file stays with one worker: tests/c/test_core.py builds in one directory. ARGS="-n 0" uses none.
test: $(EXTENSION) $(VENV)/test.installed
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

test-fast: $(EXTENSION) $(VENV)/test.installed
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile --no-subprocesses \
	    tests/unit tests/behaviour --ignore tests/unit/cli $(ARGS)

CAMPAIGNS := tests/faults tests/unit/binding tests/behaviour/test_huge.py
campaigns: $(EXTENSION) $(VENV)/test.installed
	$(BIN)/python -m pytest -m slow $(CAMPAIGNS) $(ARGS)

# Each pins its own torch and transformers, and so has its own environment.
FRAMEWORKS := llamafactory ms-swift axolotl deepspeed
build/frameworks/%/installed: | $(VENV)/dependencies.installed
	$(BIN)/python -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $* $(call requirements,dependencies)
	@touch $@

frameworks: $(EXTENSION) $(VENV)/test.installed $(FRAMEWORKS:%=build/frameworks/%/installed)
	$(BIN)/python -m pytest -m slow tests/frontends/test_frameworks.py $(ARGS)

bench: $(OUT)/fastoffload-bench

PYTHON_INCLUDE = $(shell $(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')

lint: lint-python lint-c

lint-tools: $(VENV)/lint.installed $(FEATURES) | $(if $(wildcard $(CUDA_H)),,$(CUDA_H))

# mypy reads the types of torch and transformers.
lint-python: lint-tools $(VENV)/dependencies.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

lint-c: lint-tools
	@echo $(PTX)
	@scripts/build_ptx.sh > build/gpu.ptx
	@cmp -s build/gpu.ptx $(PTX) || { echo '$(PTX) is out of date. Run: make ptx' >&2; exit 1; }
	@echo clang-format
	@$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	@echo clang-tidy
	@printf '%s\n' $(C_SOURCES) | xargs -P "$$(nproc)" -I{} $(BIN)/clang-tidy --quiet {} -- \
	    $(PREPROCESS_FLAGS) $(COMPILE_FLAGS) -isystem $(PYTHON_INCLUDE) -DPy_LIMITED_API=0x030A0000

check-gcc8: $(FEATURES) | $(BIN)/pip $(if $(wildcard $(CUDA_H)),,$(CUDA_H))
	scripts/compile_with_gcc8.sh $(PREPROCESS_FLAGS) $(COMPILE_FLAGS) -isystem $(PYTHON_INCLUDE) \
	    -DPy_LIMITED_API=0x030A0000

# It is committed, so that building needs no compiler for the GPU.
ptx:
	@mkdir -p build
	scripts/build_ptx.sh > build/gpu.ptx
	cp build/gpu.ptx $(PTX)

format: $(VENV)/lint.installed
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(C_FILES)

wheel: $(VENV)/wheel.installed $(FEATURES)
	PATH="$(abspath $(BIN)):$$PATH" scripts/build_wheel.sh

# Without one of these tools the tests would skip, and the check would seem to pass.
wheel-check: $(EXTENSION) $(VENV)/test.installed
	@for tool in micromamba bwrap qemu-x86_64; do command -v $$tool >/dev/null || { \
	    echo "$$tool is not on PATH. Install micromamba, bubblewrap and qemu-user." >&2; \
	    exit 1; }; done
	$(MAKE) wheel
	$(BIN)/python -m pytest -m slow tests/packaging tests/c/test_core.py $(ARGS)

clean:
	rm -rf build dist python/*.egg-info $(EXTENSION)

print-%:
	@echo '$($*)'
