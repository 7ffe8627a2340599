"""A program that embeds the library. It answers each line of JSON on standard input with one."""

import json
import select
import sys
import time

import kvbus

bus, *models = sys.argv[1:]
index: kvbus.Index

for line in sys.stdin:
    command, *arguments = json.loads(line)
    answer: object = None
    if command == "connect":
        index = kvbus.connect(bus, models=models or None)
        index.wait_ready(timeout=300)
    elif command == "match":
        answer = index.match(*arguments)
    elif command == "time":  # once a millisecond, until the next command
        print("null", flush=True)
        times = []
        while not select.select([sys.stdin], [], [], 0.001)[0]:
            start = time.perf_counter()
            index.match(*arguments)
            times.append(time.perf_counter() - start)
        continue
    elif command == "times":
        answer = times
    print(json.dumps(answer), flush=True)
