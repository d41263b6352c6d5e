PYTHON ?= $(or $(shell command -v python$(shell cat .python-version)),python3)
BIN := .venv/bin
PIP := $(BIN)/pip --quiet --disable-pip-version-check
READY := .venv/ready
LINKS := .venv/links
MYPY := "$(CURDIR)/$(BIN)/mypy" --config-file "$(CURDIR)/pyproject.toml" --cache-dir "$(CURDIR)/.mypy_cache"
SBX := .venv-sbx/ready
REJAX := .venv-rejax/ready
PUFFER := .venv-puffer/ready
RSL_RL := .venv-rsl-rl/ready
QUICKSTART_RUN := runs/quickstart-$(shell date +%Y%m%d-%H%M%S)

.PHONY: quickstart setup links test test-long lint types wheel unit installs images
.PHONY: bench bench-speed bench-physics bench-learning
# The tests start many processes, and each would otherwise compile every module again.
unexport PYTHONDONTWRITEBYTECODE
# Benchmarks must have the machine to themselves.
.NOTPARALLEL:

quickstart: setup
	$(BIN)/rlkit train crane-gail --steps 1000000 --out $(QUICKSTART_RUN)
	@echo
	@echo "To see the curves, run this and open http://localhost:6006"
	@echo "  $(BIN)/tensorboard --logdir runs"

setup: $(READY) links

# imitation pins an older Gymnasium and SB3 than it needs, so it goes in last, alone.
$(READY): pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv .venv
	@echo "Installing the pinned libraries. The first time, this takes a few minutes."
	$(PIP) install $(PIP_FLAGS) --constraint constraints.txt --no-warn-conflicts --editable ".[dev]"
	$(PIP) install --constraint constraints.txt --no-deps imitation
	touch $@

# Editors and mypy cannot follow setuptools' directory mapping, so they get the package as one tree.
links: $(READY)
	rm -rf $(LINKS) && mkdir -p $(LINKS)/rlkit
	ln -s "$(CURDIR)"/rlkit/[!_]* "$(CURDIR)"/rlkit/__init__.py \
		$(foreach directory,agents cli envs experiments,"$(CURDIR)/$(directory)") $(LINKS)/rlkit
	echo "$(CURDIR)/$(LINKS)" >"$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/rlkit-links.pth"

# The other checks take one core each.
test: unit
	printf 'types\nlint wheel\n' | xargs -P 2 -L 1 $(MAKE) --no-print-directory

# Long learning runs, and tests that need further packages. Run it before a release.
test-long: installs
	$(PIP) install --constraint constraints.txt mlflow wandb
	$(BIN)/pytest -m long

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/hadolint docker/Dockerfile
	$(BIN)/check-jsonschema --builtin-schema vendor.compose-spec docker/compose.yaml
	$(BIN)/check-jsonschema --builtin-schema vendor.citation-file-format CITATION.cff

# Then as a user's script sees the package, from another directory.
types: links
	cd $(LINKS) && $(MYPY) --package rlkit
	cd .venv && $(MYPY) ../tests/support/users_script.py

wheel: $(READY)
	rm -rf build
	$(BIN)/python -m build --quiet --no-isolation --outdir build/dist
	$(BIN)/python -m zipfile --extract build/dist/*.whl build/wheel
	cd build/wheel && ../../$(BIN)/python -c \
		"import rlkit; assert 'wheel' in rlkit.__file__; rlkit.compare([rlkit.train('lake-q', steps=999)])"

unit: links
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

# The wheel, and the last commit through git, each in a new venv.
installs: wheel
	printf 'wheel\ngit\n' | xargs -P 2 -I{} tests/check_installs.sh {} $(PYTHON)

images:
	docker/check-images.sh

bench: bench-speed bench-physics bench-learning

# A separate venv, so that JAX changes none of the pinned versions.
$(SBX): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip --quiet --disable-pip-version-check install --constraint constraints.txt \
		--editable . sbx-rl==0.28.0 jax==0.11.2
	touch $@

$(REJAX):
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip --quiet --disable-pip-version-check install rejax==0.1.3 gymnax==0.0.9 jax==0.12.2
	touch $@

# It needs NumPy 1, and so an older Python. Its installer downloads raylib, and compiles C and C++.
$(PUFFER):
	python3.12 -m venv $(@D)
	$(@D)/bin/pip --quiet --disable-pip-version-check install pufferlib==3.0.0
	touch $@

$(RSL_RL): constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip --quiet --disable-pip-version-check install --constraint constraints.txt \
		torch rsl-rl-lib==6.1.0
	touch $@

bench-speed: $(READY) $(SBX) $(REJAX) $(PUFFER) $(RSL_RL)
	$(BIN)/python -m benchmarks.standard_tasks
	$(BIN)/python -m benchmarks.mujoco_tasks
	$(BIN)/python -m benchmarks.tensor_speed
	$(BIN)/python -m benchmarks.training_speed
	$(BIN)/python -m benchmarks.extensions
	$(BIN)/python -m benchmarks.time_to_solve
	$(BIN)/python -m benchmarks.interface_speed
	$(BIN)/python -m benchmarks.command_speed
	$(BIN)/python -m benchmarks.grid_speed
	$(BIN)/python -m benchmarks.waters_speed
	$(BIN)/python -m benchmarks.run_costs
	$(BIN)/python -m benchmarks.gpu_speed

bench-physics: $(READY)
	$(BIN)/python -m benchmarks.crane_physics

bench-learning: $(READY)
	$(BIN)/python -m benchmarks.crane_learning
	$(BIN)/python -m benchmarks.parity
	$(BIN)/python -m benchmarks.interval_coverage
