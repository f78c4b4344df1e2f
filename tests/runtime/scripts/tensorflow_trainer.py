"""MultiWorkerMirroredStrategy under the handler's TensorFlow signature."""

import json
import sys

import tensorflow as tf

from muster_runtime import TerminationConfig, WorkerPreemptionHandler

STEPS = 12
checkpoint_dir, wait_at = sys.argv[1], int(sys.argv[2])

strategy = tf.distribute.MultiWorkerMirroredStrategy()
weight = tf.Variable(1, dtype=tf.int64)
with strategy.scope():
    # Saving this one is a collective, which hangs unless every worker takes part.
    examples = tf.Variable(
        0.0, synchronization=tf.VariableSynchronization.ON_READ, aggregation=tf.VariableAggregation.SUM
    )


def replica_step(step):
    examples.assign_add(1.0)
    return tf.distribute.get_replica_context().all_reduce("SUM", tf.identity(step))


@tf.function
def train_step(step):
    weight.assign(3 * weight + strategy.experimental_local_results(strategy.run(replica_step, (step,)))[0])


checkpoint = tf.train.Checkpoint(weight=weight, examples=examples)
handler = WorkerPreemptionHandler(strategy.cluster_resolver, checkpoint, checkpoint_dir, TerminationConfig())
print(json.dumps({"event": "ready", "step": handler.total_runs}), flush=True)
for step in range(handler.total_runs, STEPS):
    if step == wait_at:
        print(json.dumps({"event": "waiting"}), flush=True)
        sys.stdin.readline()
    handler.run(train_step, tf.constant(step, tf.int64))
print(json.dumps({"event": "done", "weight": int(weight), "examples": float(examples.numpy())}), flush=True)
handler.finish()
