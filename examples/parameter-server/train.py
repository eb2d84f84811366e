"""Fits a linear model by asynchronous gradient descent. The servers count steps, so a new worker goes on from there."""

import os
import random
import signal
import sys
import threading
from array import array

import covey

FAULT, SERVERS = sys.argv[1], int(sys.argv[2])
SHARD, STEPS, BATCH, RATE = 8, 200, 16, 0.05
TRUTH = [random.Random(index).uniform(-2, 2) for index in range(SHARD * SERVERS)]


def dot(left, right):
    return sum(a * b for a, b in zip(left, right, strict=True))


def samples(seed, count):
    dice = random.Random(seed)
    rows = [[dice.gauss(0, 1) for _ in TRUTH] for _ in range(count)]
    return [(row, dot(row, TRUTH) + dice.gauss(0, 0.01)) for row in rows]


def serve(node):
    weights, steps, lock = array("d", [0] * SHARD), [0] * node.size, threading.Lock()

    def push(payload, sender):
        with lock:  # different senders' messages are handled at once
            steps[sender] += 1
            for index, slope in enumerate(array("d", payload)):
                weights[index] -= RATE * slope

    node.on("push", push)
    node.on("pull", lambda *_: weights)
    node.on("steps", lambda _, sender: b"%d" % steps[sender])
    node.barrier()
    threading.Event().wait()  # covey stops a helper once the others have ended


def pull(node):
    return array("d", b"".join(node.request("pull", to="server").values()))


def train(node):
    with covey.phase("load"):
        data = samples(node.id, 500)
    with covey.phase("train"):
        for step in range(int(node.request("steps", to=0)[0]), STEPS):
            if (FAULT, node.id, step, os.environ["COVEY_RESTART"]) == ("kill-a-worker", "worker-1", STEPS // 2, "0"):
                os.kill(os.getpid(), signal.SIGKILL)
            weights = pull(node)
            errors = [(row, dot(row, weights) - label) for row, label in random.sample(data, BATCH)]
            slopes = array("d", [sum(row[i] * error for row, error in errors) / BATCH for i in range(len(TRUTH))])
            pushes = [node.request_async("push", slopes[r * SHARD : (r + 1) * SHARD], to=r) for r in range(SERVERS)]
            for push in pushes:
                push.result()
    node.barrier()
    with covey.phase("evaluate"):
        weights = pull(node)
        loss = sum((dot(row, weights) - label) ** 2 for row, label in samples("test", 200)) / 200
    covey.metric("loss", loss)
    print(f"{node.id}: loss {loss:.5f}")
    sys.exit(loss > 1e-3)


with covey.Node(timeout=60) as node:
    serve(node) if node.role == "server" else train(node)
