"""Synchronous training through a parameter server. The scheduler and the server never leave the import."""

import line
import mxnet as mx

store = mx.kv.create("dist_sync")
weights = mx.nd.zeros(2)
store.init("weights", weights)
store.set_optimizer(mx.optimizer.SGD(learning_rate=line.RATE))
print("training", flush=True)
for _ in range(line.STEPS):
    store.push("weights", mx.nd.array(line.gradient(weights.asnumpy(), store.rank, store.num_workers)))
    store.pull("weights", out=weights)
line.report(weights.asnumpy(), store.rank, store.num_workers)
