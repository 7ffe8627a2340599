"""Records the KV events of vLLM's scheduler on the cache layouts of popular models, with its own answers.

The scheduler, the cache managers, the hasher, the publisher and the scheduler's half of each offload connector
are vLLM's. The forward pass, the drafter and the copies between tiers are stand-ins, so no GPU or model is needed.
`make record PART=vllm` installs vLLM and runs this.
"""

import os

# These must be set before vLLM is imported.
os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
