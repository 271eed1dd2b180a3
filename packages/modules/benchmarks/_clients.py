"""Streams completions from threads of its own process, so that a server that is being timed shares no lock with them.

Each line of its input is a JSON list of requests, to be sent at once. It answers with each one's seconds to the first
and the last chunk, its text and its usage.
"""

import json
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor


def stream(request, began):
    body = json.dumps(request | {"stream": True, "stream_options": {"include_usage": True}}).encode()
    times, chunks = [], []
    with urllib.request.urlopen(f"{sys.argv[1]}/completions", body) as response:
        for line in response:
            if line.startswith(b"data: {"):
                times.append(time.perf_counter() - began)
                chunks.append(json.loads(line[6:]))
    text = "".join(chunk["choices"][0]["text"] for chunk in chunks[:-1])
    return {"first": times[0], "last": times[-1], "text": text, "usage": chunks[-1]["usage"]}


if __name__ == "__main__":
    for line in sys.stdin:
        with ThreadPoolExecutor(len(requests := json.loads(line))) as threads:
            print(json.dumps([*threads.map(stream, requests, [time.perf_counter()] * len(requests))]), flush=True)
