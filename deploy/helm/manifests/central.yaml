# One bridge for all the Pods of a headless service, here named trtllm.
bridge:
  workers:
    - {engine: trtllm, url: "http://trtllm:8000", follow_dns: true}
networkPolicy: {enginePods: app=trtllm}
