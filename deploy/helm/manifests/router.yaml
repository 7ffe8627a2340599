# Two routers, for the bridges of central.yaml or sidecar.yaml.
bridge: {enabled: false}
router: {enabled: true}
