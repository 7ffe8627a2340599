.PHONY: manifests check-deploy check-image

CHART := deploy/helm/kvbus
HELM := build/helm/bin/helm
MANIFESTS := $(notdir $(wildcard deploy/helm/manifests/*.yaml))

# Each file in deploy/kubernetes is the chart, with the values of the same name in deploy/helm/manifests.
manifests: $(MANIFESTS:%=build/manifests/%)
	cp $^ deploy/kubernetes/

# Needs docker-compose, hadolint, kubernetes-validate and systemd-analyze on PATH, but no Docker engine or cluster.
check-deploy: setup check-alerts $(MANIFESTS:%=build/manifests/%)
	diff -r deploy/kubernetes build/manifests || { echo "deploy/kubernetes is stale; run: make manifests"; false; }
	$(HELM) lint --strict $(CHART) --set pool.name=pool,picker.enabled=true,router.enabled=true
	hadolint deploy/Dockerfile
	KVBUS_SECRET=unused docker-compose -f deploy/compose.yaml config --quiet
	kubernetes-validate --strict deploy/kubernetes/*.yaml
	sed 's|/opt/kvbus|$(CURDIR)/.venv|' deploy/systemd/kvbus-bridge.service > build/kvbus-bridge.service
	systemd-analyze verify --recursive-errors=no build/kvbus-bridge.service

# Needs buildah. Its chroot isolation works where no container runtime does. With no registry, add BASE=debootstrap,
# which needs root.
check-image: $(if $(filter debootstrap,$(BASE)),build/image/debian.done)
	BUILDAH_ISOLATION=chroot DEBIAN=$(basename $<) tests/deploy/check-image build/image

build/image/debian.done:
	rm -rf $(basename $@) && mkdir -p $(@D)
	debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates bookworm $(basename $@) > $(@D)/debootstrap.log
	touch $@

build/manifests/%.yaml: deploy/helm/manifests/%.yaml $(shell find $(CHART)) | $(HELM)
	mkdir -p $(@D)
	echo "# Written by \`make manifests\` from $(CHART), with the values in $<." > $@.new
	sed -n '1p' $< >> $@.new
	$(HELM) template kvbus $(CHART) --set-string secret.name=kvbus,busLabel=true --values $< >> $@.new
	mv $@.new $@

$(HELM):
	micromamba create --yes --quiet --prefix $(CURDIR)/build/helm --channel conda-forge kubernetes-helm=4.2.0
