.PHONY: dist check-install check-deploy

# The core's wheel holds for one version of Python, so it is built for each python3.N on PATH from 3.11.
# One that does not start, like a pyenv shim of a version that is off, is passed over.
PYTHONS ?= $(sort $(notdir $(wildcard $(addsuffix /python3.1[1-9],$(subst :, ,$(PATH))))))
DIST_BIN := build/dist-tools/bin

# Each wheel is built from its sdist, which proves that the sdist is whole.
dist: $(DIST_BIN)/pyproject-build ## Build the sdists and the wheels into dist
	rm -rf dist
	for package in . $(PLUGINS); do $(DIST_BIN)/pyproject-build --quiet --sdist --outdir dist $$package || exit; done
	$(DIST_BIN)/pip wheel --quiet --no-deps --no-cache-dir --wheel-dir dist dist/kvbus_*.tar.gz
	for python in $(PYTHONS); do \
		$$python -V || continue; \
		$$python -m venv --clear build/dist-python && \
		build/dist-python/bin/pip wheel --quiet --no-deps --no-cache-dir --wheel-dir dist dist/kvbus-*.tar.gz \
		|| exit; done
	ls dist/kvbus-*.whl dist/kvbus_*.whl dist/*.tar.gz

# It compiles the core twice more, and fetches from PyPI. The git URL gives the last commit.
check-install: setup dist ## Install kvbus as users do, into empty environments
	$(BIN)/pytest -v tests/install/check_install.py

CHART := deploy/helm/kvbus
HELM := build/helm/bin/helm
# Each file in deploy/kubernetes is the chart, with the values of the same name in deploy/helm/manifests.
MANIFESTS := $(patsubst deploy/helm/%,build/%,$(wildcard deploy/helm/manifests/*.yaml))
# The promtool on PATH, or else Debian's.
PROMTOOL := $(or $(shell command -v promtool),build/prometheus/usr/bin/promtool)

check-deploy: ## Check the files in deploy, or PART: alerts, image
ifeq ($(PART),alerts)
check-deploy: $(PROMTOOL)
	$(PROMTOOL) check rules deploy/prometheus/alerts.yml
	$(PROMTOOL) test rules deploy/prometheus/alerts.test.yml
else ifeq ($(PART),image)
# Needs buildah. Its chroot isolation works where no container runtime does. With no registry, add BASE=debootstrap,
# which needs root.
check-deploy: $(if $(filter debootstrap,$(BASE)),build/image/debian.done)
	BUILDAH_ISOLATION=chroot DEBIAN=$(basename $<) tests/deploy/check-image build/image
else
# Needs docker-compose, hadolint, kubernetes-validate and systemd-analyze on PATH, but no Docker engine or cluster.
check-deploy: setup $(MANIFESTS)
	$(MAKE) check-deploy PART=alerts
	diff -r deploy/kubernetes build/manifests || { echo "deploy/kubernetes is stale; run: make generate"; false; }
	$(HELM) lint --strict $(CHART) --set pool.name=pool,pool.matchLabels.app=pool,picker.enabled=true,router.enabled=true
	hadolint deploy/Dockerfile
	install -D -t build/compose deploy/compose-secrets.sh && build/compose/compose-secrets.sh
	docker-compose --env-file build/compose/.env -f deploy/compose.yaml config --quiet
	kubernetes-validate --strict deploy/kubernetes/*.yaml
	sed 's|/opt/kvbus|$(CURDIR)/.venv|' deploy/systemd/kvbus-bridge.service > build/kvbus-bridge.service
	systemd-analyze verify --recursive-errors=no build/kvbus-bridge.service
endif

# The rest builds and installs what those need.

$(DIST_BIN)/pyproject-build:
	$(PYTHON) -m venv build/dist-tools
	$(DIST_BIN)/pip install --quiet --disable-pip-version-check "build>=1.4"

build/prometheus/usr/bin/promtool:
	mkdir -p build/prometheus
	cd build/prometheus && apt-get download --quiet prometheus && dpkg-deb --extract prometheus_*.deb .

build/image/debian.done:
	rm -rf $(basename $@) && mkdir -p $(@D)
	debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates bookworm $(basename $@) > $(@D)/debootstrap.log
	touch $@

build/manifests/%.yaml: deploy/helm/manifests/%.yaml $(shell find $(CHART)) | $(HELM)
	mkdir -p $(@D)
	echo "# Written by \`make generate\` from $(CHART), with the values in $<." > $@.new
	sed -n '1p' $< >> $@.new
	$(HELM) template kvbus $(CHART) --set-string secret.name=kvbus,busLabel=true --values $< >> $@.new
	mv $@.new $@

$(HELM):
	micromamba create --yes --quiet --prefix $(CURDIR)/build/helm --channel conda-forge kubernetes-helm=4.2.0
