# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
# On two cores too, since the tests wait for a third of their time.
JOBS ?= 3
BIN := $(VENV)/bin

ACCELERATOR := tensorlink/_channel
C_WARNINGS := -Wall -Wextra -Wconversion -Wshadow -Werror
PYTHON_HEADERS = $(shell $(BIN)/python -c "import sysconfig; print(sysconfig.get_path('include'))")
C_FLAGS = -std=c11 -O2 $(C_WARNINGS) -isystem "$(PYTHON_HEADERS)" -fPIC -shared $(ACCELERATOR)/*.c
SANITIZED := build/sanitized
AARCH64 := build/aarch64
INSTALL := $(BIN)/python -m pip install --quiet --no-compile

OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.14
OLDEST_TORCH := torch==2.8.0
NEWEST_TORCH := torch==2.14.1
# One torch thread for each process, or the workers' threads would spin against each other.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses $(JOBS) --dist worksteal
SUITES_FOR_BOTH_PATHS := $(addprefix tests/links/test_,conformance.py broken_links.py liveness.py) \
	$(addprefix tests/calls/test_,parity.py replies.py scenarios.py flow.py) tests/runtime/test_lost_peers.py tests/runtime/test_signals.py tests/core/test_simulation.py
# The rest of tests/channel needs a loop of calls that outruns the background thread, which no emulated one does.
EMULATED_SUITES := tests/calls/test_scenarios.py $(addprefix tests/channel/test_,line.py line_references.py plain.py \
	records.py references.py ring.py sources.py twin.py)

.PHONY: demo test test-slow test-unaccelerated test-all test-sanitized test-aarch64 test-versions test-oldest test-newest test-gpu test-simulated test-docker lint bench soak sweep clean

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py

# The quick tier. It downloads nothing, and needs no root.
test: $(VENV)/.dev
	$(PYTEST) -m "not slow" $(ARGS)

# The tests of a file share what they have built.
test-slow: $(VENV)/.dev $(VENV)/.examples $(VENV)/.nccl
	$(PYTEST) --dist loadfile -m slow $(ARGS)

# The conformance, gradient and fault suites once more, as an installation without a compiler runs them.
test-unaccelerated: $(VENV)/.dev
	TENSORLINK_ACCELERATOR=0 $(PYTEST) -m "not slow or both_paths" $(SUITES_FOR_BOTH_PATHS) $(ARGS)

test-all: test test-slow test-unaccelerated

# The accelerator's tests on a copy of the package, compiled with AddressSanitizer and UBSan. It needs gcc.
test-sanitized: $(VENV)/.dev
	rm -rf $(SANITIZED) && mkdir -p $(SANITIZED) && cp -r pyproject.toml tensorlink tests $(SANITIZED)
	gcc $(C_FLAGS) -g -fsanitize=address,undefined -fno-sanitize-recover=all -o $(SANITIZED)/$(ACCELERATOR)/native.abi3.so
	cd $(SANITIZED) && LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc PYTHONPATH=$$PWD REQUIRE_ACCELERATOR=1 OMP_NUM_THREADS=1 \
		$(abspath $(BIN))/python -m pytest --capture=sys --timeout 300 tests/channel $(ARGS)

# The accelerator's tests under qemu, on Debian's Python for aarch64.
test-aarch64: PYTHON_HEADERS = $(AARCH64)/root/usr/include/python3.11
test-aarch64: $(AARCH64)/root/usr/bin/python
	rm -rf $(AARCH64)/tree && mkdir $(AARCH64)/tree && cp -r pyproject.toml server tensorlink tests $(AARCH64)/tree
	aarch64-linux-gnu-gcc $(C_FLAGS) -idirafter $(AARCH64)/root/usr/include -o $(AARCH64)/tree/$(ACCELERATOR)/native.abi3.so
	cd $(AARCH64)/tree && PYTHONPATH=$$PWD:$$PWD/server REQUIRE_ACCELERATOR=1 OMP_NUM_THREADS=1 \
		$(abspath $<) -m pytest --timeout 600 -m "not slow" -k "not processes" $(EMULATED_SUITES) $(ARGS)

# The ends of the supported range, each in an environment of its own. On Linux each torch takes gigabytes.
test-versions: test-oldest test-newest

# $(call require-python,VARIABLE,VERSION)
require-python = @[ "$$($($1) -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null)" = $2 ] \
	|| { echo "'$($1)' is not Python $2. Install that, and name it: make $@ $1=/path/to/python$2" >&2; exit 1; }

test-oldest:
	$(call require-python,OLDEST_PYTHON,3.11)
	$(MAKE) test-all VENV=$(VENV)-oldest PYTHON=$(OLDEST_PYTHON) TORCH=$(OLDEST_TORCH)

test-newest:
	$(call require-python,NEWEST_PYTHON,3.14)
	$(MAKE) test-all VENV=$(VENV)-newest PYTHON=$(NEWEST_PYTHON) TORCH=$(NEWEST_TORCH)

# With the machine's own Python and torch. It installs nothing.
test-gpu:
	$(PYTHON) -m tests.gpu.report $(ARGS)

# The same on simulated GPUs, with a CUDA build of torch.
test-simulated:
	$(MAKE) $(VENV)-cuda/.dev $(VENV)-cuda/.examples VENV=$(VENV)-cuda TORCH=$(NEWEST_TORCH)
	SIMULATED_GPUS=4 $(PYTHON) -m tests.gpu.simulator $(VENV)-cuda/bin/python -m tests.gpu.report $(ARGS)

# Builds the images and runs the Compose cluster: on your engine, or with none or PRIVATE_ENGINE=1 on one of its own.
test-docker: $(VENV)/.dev
	$(BIN)/python -m pytest --verbose --capture=no --exitfirst tests/docker/check_cluster.py $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(CC) $(C_FLAGS) -o $(VENV)/lint.so

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/.dev
	$(BIN)/python -m tests.soak $(ARGS)

sweep: $(VENV)/.dev $(VENV)/.examples
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.sweep --jobs $(JOBS) $(ARGS)
	$(PYTEST) --dist load tests/sweep/check_real.py

clean:
	rm -rf $(VENV) $(VENV)-oldest $(VENV)-newest $(VENV)-cuda build dist *.egg-info $(ACCELERATOR)/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(AARCH64)/root/usr/bin/python: .ci/emulated-python
	$< $(AARCH64)/root "$(OLDEST_TORCH)"

# NCCL's own wheel, to check the binding against. A CUDA build of torch has brought it already.
$(VENV)/.nccl: $(VENV)/.dev
	[ "$$(uname)" != Linux ] || ls $(VENV)/lib/*/site-packages/nvidia/nccl >/dev/null 2>&1 \
		|| $(INSTALL) --no-deps nvidia-nccl-cu13==2.28.9
	touch $@

# An editable install compiles the accelerator in place. If that fails, the old one must not stay in use.
$(VENV)/.accelerator: setup.py $(wildcard $(ACCELERATOR)/*.[ch]) | $(BIN)/python
	rm -f $(ACCELERATOR)/*.so
	$(INSTALL) --no-deps --editable .
	@[ -f $(ACCELERATOR)/native.abi3.so ] || echo "Going on without the accelerator. 'make lint' shows why it did not compile."
	touch $@

# One stamp for each extra in pyproject.toml. Most modules are never imported, so none is compiled ahead.
$(VENV)/.%: pyproject.toml | $(VENV)/.accelerator
	$(INSTALL) "$(TORCH)" --editable ".[$*]"
	touch $@
