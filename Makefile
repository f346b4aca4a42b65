PYTHON ?= python3
VENV ?= .venv
FOREIGN := $(VENV)-foreign
PYTEST := $(VENV)/bin/pytest -q -n 2 --dist loadgroup
# These compare with one device, and are compiled as a user's program is.
SAME_NUMBERS := tests/test_same_numbers.py tests/engine/test_global_batch.py tests/engine/test_meshes.py

.PHONY: train test test-all test-gpu test-foreign test-lm test-kubernetes storage-programs lint docs benchmark benchmark-storage benchmark-faults

# Train the digits recipe on two workers.
train: $(VENV)/.installed
	$(VENV)/bin/instep train digits --workers 2

test: $(VENV)/.installed
	$(VENV)/bin/python -m compileall -q src
	$(PYTEST) $(CASES) $(SAME_NUMBERS)
	QUICK_COMPILER=1 $(PYTEST) $(CASES) $(addprefix --ignore ,$(SAME_NUMBERS))

# The same, on every count of replicas and workers.
test-all:
	$(MAKE) test CASES=--every-count

# The tests that need an NVIDIA GPU.
test-gpu: $(VENV)/.installed
	$(VENV)/bin/python -m pip install --quiet --editable ".[cuda]"
	JAX_PLATFORMS=cuda,cpu $(VENV)/bin/pytest -q -n 4 --dist loadgroup -k gpu

# The tests of tf.data datasets and PyTorch loaders, in an environment that has both libraries.
test-foreign: $(FOREIGN)/.installed
	$(FOREIGN)/bin/pytest -q tests/training/test_foreign_data.py

# Language models beside transformers, and under a memory cap. It downloads three small models from Hugging Face.
test-lm: $(VENV)/.installed $(FOREIGN)/.installed
	TRANSFORMERS_PYTHON=$(abspath $(FOREIGN))/bin/python $(VENV)/bin/pytest -q --every-count tests/tools/lm

# The manifests on a real API server, from conda-forge.
test-kubernetes: $(VENV)/kubernetes/bin/kubectl
	PATH="$(abspath $(VENV))/kubernetes/bin:$$PATH" $(VENV)/bin/pytest -q tests/elastic/test_manifests.py

# SeaweedFS and rclone, from conda-forge. Without them the tests of s3:// skip.
storage-programs: $(VENV)/storage/bin/weed

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# The manual as a site, in site/.
docs: $(VENV)/.installed
	$(VENV)/bin/python -m pip install --quiet --editable ".[docs]"
	$(VENV)/bin/mkdocs build

benchmark: $(VENV)/.installed
	$(VENV)/bin/python benchmarks/run.py

# 50 kills during saves to an S3 server that fails.
benchmark-storage: $(VENV)/.installed storage-programs
	$(VENV)/bin/python benchmarks/storage.py

# 1,000 seeded faults in elastic jobs. It needs root.
benchmark-faults: $(VENV)/.installed
	$(VENV)/bin/python benchmarks/faults.py random --jobs 2

$(VENV)/kubernetes/bin/kubectl: | $(VENV)/.installed
	micromamba create --yes --quiet --prefix $(abspath $(VENV))/kubernetes --override-channels --channel conda-forge \
		"kubernetes-server>=1.33" kubernetes-client etcd

$(VENV)/storage/bin/weed: | $(VENV)/.installed
	micromamba create --yes --quiet --prefix $(abspath $(VENV))/storage --override-channels --channel conda-forge \
		"seaweedfs>=4.18" rclone

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable ".[dev]"
	$(VENV)/bin/python -m pip install --quiet --no-deps "keras-hub==0.32.*"
	touch $@

$(FOREIGN)/.installed: pyproject.toml
	$(PYTHON) -m venv $(FOREIGN)
	$(FOREIGN)/bin/python -m pip install --quiet --editable . pytest "tensorflow==2.22.*" torch==2.13.0 "transformers==5.*"
	touch $@
