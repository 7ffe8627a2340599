# Two endpoint pickers and a bridge for an InferencePool, here named vllm. It takes the place of central.yaml.
pool: {name: vllm, matchLabels: {app: vllm}}
picker: {enabled: true}
