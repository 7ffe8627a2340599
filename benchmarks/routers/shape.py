"""The fleet's shape. Each run has a network namespace of its own, so all use the same ports. Worker n adds n."""

MODEL = "m"
WORKERS = 8
BLOCK_SIZE = 64
BLOCKS = 1024
SPEED = 0.1  # of Dynamo's default engine; low, so that simulated time dwarfs this machine's delays
TOKENIZE_SECONDS = (
    2.4e-6 / SPEED
)  # for each token: what real vLLM took on one core, slowed as the engines are

HTTP_PORT = 8000
EVENTS_PORT = 5500
REPLAY_PORT = 5600
COMPLETED_PORT = 5700  # the events again, with the fields that Dynamo's engines leave out
ROUTER_PORT = 8090
