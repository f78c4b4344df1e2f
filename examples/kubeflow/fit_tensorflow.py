"""All-reduce among the workers in TF_CONFIG."""

import line
import numpy as np
import tensorflow as tf

strategy = tf.distribute.MultiWorkerMirroredStrategy()
rank, size = strategy.cluster_resolver.task_id, strategy.num_replicas_in_sync


@tf.function
def total(part):
    return strategy.run(lambda: tf.distribute.get_replica_context().all_reduce("SUM", tf.identity(part)))


weights = np.zeros(2)
for _ in range(line.STEPS):
    weights -= line.RATE * total(tf.constant(line.gradient(weights, rank, size))).numpy()
line.report(weights, rank, size)
