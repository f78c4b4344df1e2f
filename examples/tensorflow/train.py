"""MultiWorkerMirroredStrategy training with TensorFlow's own preemption handler. It knows nothing of Muster.

    muster run -n 2 --framework tensorflow --checkpoints -- python train.py '$(MUSTER_CHECKPOINT_DIR)'

The handler asks Google's metadata host whether it is on GCE. Elsewhere, set GCE_METADATA_IP=127.0.0.1:9
to spare it the wait.
"""

import hashlib
import os
import sys
import time

import numpy as np
import tensorflow as tf

STEPS = int(os.environ.get("STEPS", 200))
STEP_SECONDS = float(os.environ.get("STEP_SECONDS", 0.02))  # slows it down enough to watch
BATCH, FEATURES = 48, 6

strategy = tf.distribute.MultiWorkerMirroredStrategy()
with strategy.scope():
    weights = tf.Variable(
        tf.zeros([FEATURES], tf.float64), aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA
    )
steps_done = tf.Variable(0, dtype=tf.int64)


def gradient_of_share(inputs, labels):
    context = tf.distribute.get_replica_context()
    share = slice(context.replica_id_in_sync_group, None, strategy.num_replicas_in_sync)
    with tf.GradientTape() as tape:
        logits = tf.linalg.matvec(inputs[share], weights)
        loss = tf.reduce_sum(tf.nn.sigmoid_cross_entropy_with_logits(labels[share], logits)) / BATCH
    return context.all_reduce("SUM", tape.gradient(loss, weights))


@tf.function
def train_step(inputs, labels):
    gradients = strategy.experimental_local_results(strategy.run(gradient_of_share, (inputs, labels)))
    weights.assign_sub(0.1 * gradients[0])
    steps_done.assign_add(1)


checkpoint = tf.train.Checkpoint(weights=weights, steps_done=steps_done)
handler = tf.distribute.experimental.PreemptionCheckpointHandler(
    strategy.cluster_resolver, checkpoint, sys.argv[1]
)

for step in range(int(steps_done), STEPS):
    # A batch depends on its step alone, so a job of any size, resumed anywhere, learns the same.
    inputs = np.random.default_rng(step).normal(size=(BATCH, FEATURES))
    handler.run(train_step, inputs, (inputs @ np.linspace(-1, 2, FEATURES) > 0).astype(float))
    if strategy.cluster_resolver.task_id == 0:
        print(f"step {step + 1}")
    time.sleep(STEP_SECONDS)

final = weights.numpy()
print(f"FINAL step={STEPS} checksum={hashlib.sha256(final).hexdigest()[:16]} sum={final.sum():.9f}")
