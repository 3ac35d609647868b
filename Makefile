PYTHON ?= python3
BIN := .venv/bin
# The card type and the start-up hook are copied at install time, even by an editable install.
PACKAGING := pyproject.toml gpucal_flow/metaflow/card_type.py $(wildcard gpucal_flow/workload/boot/gpucal*)

export AWS_EC2_METADATA_DISABLED := true
# An installed package has its bytecode. Without it, each process that a test or a benchmark starts compiles ours anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test pytest lint test-fast test-slow test-gpu test-compat test-onnx test-cluster test-real bench chaos soak

demo: .venv/.demo
	@$(BIN)/python examples/demo.py

# Many tests wait on a real sampler or scheduler, so it takes more workers than cores to keep two cores busy.
WORKERS ?= 4
# The workers fill the cores already, and torch's threads would spin while they wait for each other.
pytest test-fast: export OMP_NUM_THREADS := 1

test: .venv/.dev
	@$(MAKE) --no-print-directory --jobs 2 lint pytest

# In a new environment, collecting once compiles what each worker would otherwise compile for itself.
pytest: .venv/.dev
	@$(BIN)/pytest --collect-only -q >/dev/null || true
	$(BIN)/pytest -n $(WORKERS) --dist loadgroup

test-fast: .venv/.dev
	$(BIN)/pytest --fast -q -n 2 --dist loadgroup

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: .venv/.dev
	$(BIN)/pytest -m slow

test-gpu: .venv/.dev
	$(BIN)/pytest -m gpu -rP

BENCHMARKS := side_by_side idle_lines idle_cost history autosize merge \
	long_run step_hooks dag_import passive_check fleet smi_log 'estimates --cpu' serving scaling

# Runs them all, and fails if any was over its budget.
bench: .venv/.peers
	@over=0; for one in $(BENCHMARKS); do echo "== $$one"; $(BIN)/python -m benchmarks.$$one || over=1; done; exit $$over

# nvitop would replace our pinned nvidia-ml-py with an older one.
.venv/.peers: .venv/.dev
	$(BIN)/pip install --quiet --no-deps nvitop==1.7.2
	@touch $@

chaos: .venv/.dev
	$(BIN)/python -m tests.chaos.campaign
	$(MAKE) soak

soak: .venv/.dev
	$(BIN)/python -m tests.chaos.soak

test-compat: compat-airflow-2.11 compat-airflow-3.1 compat-metaflow-2.16 test-onnx

compat-airflow-2.11: PINNED = 'apache-airflow[statsd]==2.11.2'
compat-airflow-3.1: PINNED = 'apache-airflow[statsd]==3.1.8'
compat-metaflow-2.16: PINNED = metaflow==2.16.0 'moto[s3,server]==5.2.7' kubernetes
compat-airflow-%: TESTS = tests/airflow/test_operator.py tests/airflow/test_fleet.py tests/airflow/test_autosize_and_retries.py
compat-metaflow-%: TESTS = tests/metaflow
compat-%:
	test -d .compat/$* || $(PYTHON) -m venv .compat/$*
	.compat/$*/bin/pip install --quiet $(PINNED) pytest pytest-timeout pytest-xdist -e .
	.compat/$*/bin/pytest -m compat $(TESTS)

# In a folder of its own, since it brings its own protobuf.
test-onnx: .venv/.dev
	test -d .compat/onnx || $(BIN)/pip install --quiet --target .compat/onnx onnx==1.24.0 onnxscript==0.7.2
	PYTHONPATH=.compat/onnx $(BIN)/pytest tests/workload/test_call_hook.py -k onnx

# Needs Debian's redis-server and postgresql.
test-cluster: .compat/cluster/.installed
	.compat/cluster/bin/pytest tests/cluster/celery_fleet.py

# Airflow's Celery provider cannot import Celery 5.7.
.compat/cluster/.installed: PINNED = 'apache-airflow[celery,postgres]==3.3.2' celery==5.6.3
.compat/cluster/.installed: $(PACKAGING)
	test -d .compat/cluster || $(PYTHON) -m venv .compat/cluster
	.compat/cluster/bin/pip install --quiet $(PINNED) playwright pytest pytest-timeout -e .
	@touch $@

# Needs micromamba, Chromium, and user namespaces for bubblewrap.
test-real: .venv/.dev .compat/real/.installed .compat/fab/.installed
	$(BIN)/pytest tests/real/pods.py tests/real/argo.py tests/real/datastore.py tests/real/recipes.py
	$(BIN)/pytest tests/real/autosize.py
	$(BIN)/pytest -m 'not gpu' tests/multinode/test_real_jobs.py
	.compat/fab/bin/pytest tests/cluster/fab_roles.py

# This Python, with nothing installed, is the one in the pods' image.
.compat/real/.installed: PINNED = kubernetes-server=1.34.3 etcd=3.4.16 seaweedfs=4.18 openssh bubblewrap python=3.10
.compat/real/.installed:
	micromamba create --quiet --yes --prefix $(CURDIR)/.compat/real --channel conda-forge $(PINNED)
	@touch $@

.compat/fab/.installed: $(PACKAGING)
	test -d .compat/fab || $(PYTHON) -m venv .compat/fab
	.compat/fab/bin/pip install --quiet 'apache-airflow[fab]==3.3.2' playwright pytest pytest-timeout psutil -e .
	@touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: $(PACKAGING) | $(BIN)/python
	$(BIN)/pip install --quiet -e '.[metaflow]'
	@touch $@

# Compiling it all takes a minute, and most of it is never imported.
.venv/.dev: requirements-dev.txt $(PACKAGING) | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile -r requirements-dev.txt -e .
	@touch $@
