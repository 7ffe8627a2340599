# The objects are named RELEASE-bridge, RELEASE-bus, RELEASE-router and RELEASE-picker.

# Build it from deploy/Dockerfile, and push it to your registry.
image: kvbus:0.1.0
imagePullSecrets: []

# One Secret holds all three. With no name, the chart makes RELEASE-hash with random values, and keeps them across
# upgrades. Give your own if you use `helm template`, as Argo CD does, which would make others each time.
secret:
  name: ""
  key: secret # the hash secret
  tokenKey: token # the token for the operators' routes of routers and pickers
  # The routers' --api-keys file. With "" and no such flag of your own, they check no key and have no token. They then
  # admit only your gateway, and serve the operators' routes only inside their Pods.
  apiKeysKey: api-keys

networkPolicy:
  enabled: true
  # Only the bridge may reach these ports of the engines' Pods, and any that a table gives as `events` or `replay`.
  eventPorts: {first: 5557, last: 5599}
  # The engines' Pods, as in app=llama, where the chart cannot find them from a pool or a `url`. With "none", it leaves
  # those engines' ports to you.
  enginePods: ""
  # Whether a policy of your own already selects the engines' Pods. If so, the chart's only adds the bridge to it.
  # Otherwise it opens their other ports to all. It must be set if their namespace has any policy of yours.
  enginesIsolated: null
  # Pickers, and routers with no keys, admit the gateways' Pods of this namespace. By default, the release's.
  gatewayNamespace: ""
  # NetworkPolicy peers to admit in place of those, such as an ipBlock for a gateway outside the cluster.
  gatewayPeers: []

# Listen on IPv6 addresses, for a cluster whose Pods have no IPv4 address, or have their IPv6 address first.
ipv6: false

# Routers and pickers follow every bridge whose label kvbus/bridge has this value. By default, the release's name.
busLabel: ""

# An InferencePool in the release's namespace, whose Pods the bridge follows.
pool:
  name: ""
  engine: vllm
  # More keys of its [[worker]] table, such as {events: 5557, replay: 5558}.
  settings: {}
  # Whether the chart also makes the pool, with its own picker. The last two keys are for that, and tell the
  # NetworkPolicy of a pool that the chart cannot read, as under `helm template`.
  create: false
  matchLabels: {}
  targetPorts: [8000]

# One bridge for the pool and for `workers`. It has no `replicas`, as an engine must never have two bridges.
bridge:
  enabled: true
  # [[worker]] tables, such as {engine: vllm, pods: app=llama, port: 8000}. A change needs no restart.
  workers: []
  # Top-level keys of the config, such as {load_interval: 2}.
  settings: {}
  # The volume for checkpoints. With "", they last only as long as the Pod.
  storage: 4Gi
  storageClassName: ""
  resources:
    requests: {cpu: "1", memory: 512Mi}
  # Each of the bridge, the router and the picker takes these.
  args: []
  env: []
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []

router: &frontEnd
  enabled: false
  replicas: 2
  # A Pod that is to stop goes on taking requests for this long, until its Service's clients have dropped it.
  preStopSeconds: 5
  # Its requests then have this long to finish. Keep it above your longest response.
  graceSeconds: 120
  resources:
    requests: {cpu: "1", memory: 512Mi}
  args: []
  env: []
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []

picker: *frontEnd

# An example of engines that each have a bridge in their own Pod. The bridge's container meets the `restricted` Pod
# Security level. The engine's is taken as it is, and this one meets only `baseline`.
sidecar:
  enabled: false
  engine: vllm # also the name of the Deployment
  port: 8000
  replicas: 2
  resources:
    requests: {cpu: 250m, memory: 256Mi}
  container:
    name: engine
    image: vllm/vllm-openai:latest
    command: [vllm, serve, org/model]
    args:
      - --kv-events-config
      - '{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5558"}'
    readinessProbe:
      httpGet: {path: /health, port: 8000}
    resources:
      limits: {nvidia.com/gpu: "1"}
