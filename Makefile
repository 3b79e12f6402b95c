PYTHON ?= python3
RESULTS ?= bench/results
OLDEST ?= build/oldest
TESTS ?= -m 'not slow'
VENV := .venv/bin

.PHONY: install train test test-slow test-oldest-triton test-emulated test-all test-oldest lint docs tutorials site bench sanitize wheel gpu

install: .venv/installed

# The C++ is built against the torch that will run it, which also spares a second download.
.venv/installed: pyproject.toml setup.py $(wildcard csrc/*.h csrc/*/*)
	test -x $(VENV)/python || $(PYTHON) -m venv .venv
	$(VENV)/pip install 'torch>=2.11' 'setuptools>=77'
	$(VENV)/pip install --no-build-isolation -e '.[dev]'
	touch $@

train: install
	$(VENV)/python -m fastvqa.train --method rmlvqa

test: install
	$(VENV)/pytest -n 2 -m 'not slow'

# The tests that start compilers, other processes or whole runs.
test-slow: install
	$(VENV)/pytest -n 2 -m slow

# The oldest Triton that we support, in front of the installed one. Its interpreter fails under NumPy 2.4.
build/triton-3.6/installed: | install
	$(VENV)/pip install --no-deps --upgrade --target $(@D) triton==3.6.0 'numpy<2.4'
	touch $@

test-oldest-triton: install build/triton-3.6/installed
	PYTHONPATH=build/triton-3.6 $(VENV)/pytest -n 2 tests/kernels -m 'not slow' -k 'triton or interpreter or launch'
	PYTHONPATH=build/triton-3.6 $(VENV)/pytest -n 2 tests/kernels -m slow -k 'test_launcher or (every_triton_kernel and 90)'

# The C++ kernels' tests as other processors would run them. PROCESSORS names some of tests/emulated/processors.py.
test-emulated: install
	CXX=clang++ $(VENV)/python -m tests.emulated.build
	$(VENV)/python -m tests.emulated $(PROCESSORS)

test-all: test test-slow test-oldest-triton

# The quick tests with every dependency at its declared minimum, on a copy that has an environment of its own.
test-oldest:
	test -x $(OLDEST)/bin/python || $(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install pytest hypothesis pytorch-metric-learning $$($(OLDEST)/bin/python -c "import tomllib; \
		p = tomllib.load(open('pyproject.toml', 'rb')); \
		needs = p['build-system']['requires'] + p['project']['dependencies'] + p['project']['optional-dependencies']['onnx']; \
		print(*(r.replace('>=', '==') for r in needs))")
	rm -rf $(OLDEST)/copy && mkdir $(OLDEST)/copy
	git ls-files -z | xargs -0 tar cf - | tar xf - -C $(OLDEST)/copy
	cd $(OLDEST)/copy && ../bin/python setup.py -q build_ext --inplace && ../bin/python -m pytest $(TESTS)

lint: install
	$(VENV)/ruff check .
	$(VENV)/ruff format --check .
	PYTHONPATH=.:kernels $(VENV)/lint-imports --no-cache
	$(VENV)/mypy

docs: install
	$(VENV)/python docs/write_settings.py
	$(VENV)/python docs/write_reference.py

tutorials: install
	$(VENV)/python docs/run_pages.py

# Any warning, such as a broken link or a docstring that names a wrong argument, fails the build.
site: install
	PATH="$(abspath $(VENV)):$$PATH" mkdocs build

bench: install
	$(VENV)/pytest bench/ --benchmark-only --results $(RESULTS)/cpu.json

# The C++ kernels' tests at each SIMD level, on a copy built with the address and undefined-behaviour sanitisers.
sanitize: install
	rm -rf build/sanitize && mkdir -p build/sanitize
	cp -r csrc examples fastvqa kernels tests setup.py pyproject.toml README.md LICENSE build/sanitize
	cd build/sanitize && rm -f kernels/*/*.so && \
	CXXFLAGS='-g -fsanitize=address,undefined -fno-sanitize-recover=all' ../../$(VENV)/python setup.py -q build_ext --inplace && \
	for level in $$(../../$(VENV)/python -c 'import fastvqa_kernels._core.native as n; n.load_cpu(); print(n.cpu.simd_levels())'); do \
		echo "SIMD level $$level" && FASTVQA_SIMD=$$level ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
		../../$(VENV)/python -m pytest tests/kernels -q -m 'not slow' -k 'not (triton or reference or cuda or compiles)' || exit 1; \
	done

# This machine's wheel, in dist/. It is built from a source distribution, so nothing of an earlier build gets in.
wheel: install
	rm -rf build/wheel
	FASTVQA_NO_BUILD=cuda $(VENV)/python -m build --no-isolation --outdir build/wheel
ifeq ($(shell uname),Linux)
	PATH="$(abspath $(VENV)):$$PATH" auditwheel repair --exclude libtorch_cpu.so --wheel-dir dist build/wheel/*.whl
else
	mkdir -p dist && cp build/wheel/*.whl dist
endif

# For a GPU machine with no network: it installs nothing, and uses the Python that it finds. STAGES names some stages.
gpu:
	PYTHONPATH=.:kernels $(PYTHON) -m bench.gpu --out $(RESULTS) $(STAGES)
