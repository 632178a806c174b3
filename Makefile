# Shortcuts over CMake. Each first installs the system packages that it lacks.
#
#   make run     build the command, and run a verified tensor-parallel GEMM (ARGS adds flags)
#   make test    build everything, and run the tests
#   make lint    check formatting, layers, clang-tidy, ruff and mypy
#   make format  apply the formatting
#   make docs    generate the reference of the C++ and Python APIs, in build/docs

BUILD ?= build
VENV ?= $(abspath $(BUILD))/venv
JOBS ?= $(shell nproc)
CMAKE_ARGS ?=
ARGS ?=

.PHONY: run test lint format docs environment
.NOTPARALLEL:

configure = cmake -S . -B $(BUILD) -G Ninja --log-level=NOTICE $(1) $(CMAKE_ARGS)
# Runs two commands at once, and fails if either does.
together = $(1) & $(2); second=$$?; wait $$! && exit $$second

# A new build for `run` has kernels only for the GPUs that are present. Tests have those of every GPU.
gpus = $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | sed -n 's/^\([0-9]*\)\.\([0-9]\)$$/\1\2/p' | sort -u | paste -sd ';')
this_machine = $(if $(gpus),'-DCMAKE_CUDA_ARCHITECTURES=$(gpus)',-DTILEWEFT_CPU_ONLY=ON)
is_chosen = $(wildcard $(BUILD)/CMakeCache.txt)$(CUDAARCHS)$(findstring ARCHITECTURES,$(CMAKE_ARGS))
every_machine = -UCMAKE_CUDA_ARCHITECTURES -UTILEWEFT_CPU_ONLY

run:
	@scripts/install-packages.sh build
	@$(call configure,$(if $(is_chosen),,$(this_machine)))
	@cmake --build $(BUILD) --parallel $(JOBS) --target tileweft_command
	$(BUILD)/tileweft dist-gemm $(ARGS)

# Installing PyTorch keeps only one core busy, so the C++ is compiled meanwhile.
test:
	@scripts/install-packages.sh build test
	@$(call configure,$(every_machine) -DTILEWEFT_TESTS=ON)
	@$(call together,scripts/python-environment.sh $(VENV),cmake --build $(BUILD) --parallel $(JOBS) --target tileweft_tests)
	@$(MAKE) --no-print-directory environment
	@cmake --build $(BUILD) --parallel $(JOBS)
	ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure --no-tests=error --progress
	PYTHONPATH=$(BUILD)/python $(VENV)/bin/pytest --numprocesses $(JOBS) --maxprocesses 4 --dist worksteal

lint: environment
	@scripts/install-packages.sh lint
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	@cmake --build $(BUILD) --parallel $(JOBS) --target _core_stub
	$(call together,MYPYPATH=$(BUILD)/python $(VENV)/bin/mypy --cache-dir $(BUILD)/mypy,scripts/lint.sh $(BUILD) $(JOBS))

format: environment
	@scripts/install-packages.sh lint
	scripts/sources.sh | xargs clang-format-22 -i
	$(VENV)/bin/ruff format

docs: environment
	@scripts/install-packages.sh docs
	@cmake --build $(BUILD) --parallel $(JOBS) --target _core
	PYTHONPATH=$(BUILD)/python $(VENV)/bin/python scripts/reference.py $(BUILD)/docs

environment:
	@scripts/install-packages.sh build test
	@scripts/python-environment.sh $(VENV)
	@$(call configure,$(every_machine) -DTILEWEFT_TESTS=ON -DTILEWEFT_PYTHON=ON -DPython_EXECUTABLE=$(VENV)/bin/python)
