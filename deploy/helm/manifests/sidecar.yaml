# A bridge in each engine's Pod.
bridge: {enabled: false}
sidecar: {enabled: true}
