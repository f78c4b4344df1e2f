"""The chief of a ParameterServerStrategy job; see parameter-server.yaml."""

import os
import time

import tensorflow as tf

from muster_runtime import WorkerPreemptionHandler

ROUNDS = int(os.environ.get("STEPS", 100))
STEP_SECONDS = float(os.environ.get("STEP_SECONDS", 0.02))  # slows it down enough to watch
TRUTH = [1.0, -2.0, 3.0, -4.0]

resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
strategy = tf.distribute.ParameterServerStrategy(resolver)
coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
with strategy.scope():
    weights = tf.Variable(tf.zeros([len(TRUTH)]))


@tf.function
def update():
    inputs = tf.random.normal([32, len(TRUTH)])
    error = tf.linalg.matvec(inputs, weights - TRUTH)
    weights.assign_sub(0.05 * tf.linalg.matvec(inputs, error, transpose_a=True) / 32)


def train_round(number):
    for _ in range(4):
        coordinator.schedule(update)
    coordinator.join()
    print(f"step {number + 1}")
    time.sleep(STEP_SECONDS)


handler = WorkerPreemptionHandler(resolver, tf.train.Checkpoint(weights=weights), total_steps=ROUNDS)
for number in range(handler.total_runs, ROUNDS):
    handler.run(train_round, number)

print(f"FINAL step={ROUNDS} error={float(tf.reduce_max(tf.abs(weights - TRUTH))):.3f}")
