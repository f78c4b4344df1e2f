"""Keras with all that a careless resume would disturb: shuffling, dropout, accumulation and schedules
that follow the evaluations and the epochs."""

import keras
import numpy as np
import tensorflow as tf

from muster_runtime.trainers.keras import PreemptionCallback
from tests.runtime.scripts import scenario
from tests.runtime.scripts.scenario import OPTIONS, reach, say

STEPS_AN_EPOCH = 4

keras.utils.set_random_seed(0)
inputs = np.random.default_rng(0).normal(size=(scenario.SAMPLES, 4)).astype("float32")
labels = np.sin(inputs.sum(axis=1, keepdims=True))
dataset = tf.data.Dataset.from_tensor_slices((inputs, labels))
batches = dataset.shuffle(scenario.SAMPLES).batch(scenario.GLOBAL_BATCH)
DATA = {
    "dataset": {"x": batches, "shuffle": False},
    "endless": {"x": batches.repeat(), "shuffle": False, "steps_per_epoch": STEPS_AN_EPOCH},
    "unknown length": {"x": batches.filter(lambda *_: True), "shuffle": False},
    "too little": {"x": batches.filter(lambda x, _: len(x) < scenario.GLOBAL_BATCH), "shuffle": False},
}


class Narrator(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        reach(f"step {steps_done() + 1}")

    def on_train_batch_end(self, batch, logs=None):
        say("step", step=steps_done())

    def on_test_batch_begin(self, batch, logs=None):
        reach(f"evaluation {steps_done()}")

    def on_epoch_begin(self, epoch, logs=None):
        reach("start")

    def on_epoch_end(self, epoch, logs=None):
        say("evaluated", step=steps_done(), loss=[logs["loss"], logs["val_loss"]])


def steps_done():
    return int(model.optimizer._iterations)


model = keras.Sequential([keras.layers.Dense(8), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
# Tracing would take most of each attempt. The end-to-end test traces.
model.compile(keras.optimizers.Adam(0.05, gradient_accumulation_steps=3), "mse", run_eagerly=True)
for _ in range(OPTIONS.get("fits", 1)):
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
        keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=100, factor=0.5),
        Narrator(),
    ]
    if scenario.CALLBACK is not None:
        callbacks.append(PreemptionCallback(**scenario.CALLBACK))
    if OPTIONS.get("stop_early"):
        callbacks.append(keras.callbacks.EarlyStopping(min_delta=100, patience=2))
    model.fit(
        **DATA[OPTIONS.get("data", "dataset")],
        epochs=scenario.EPOCHS,
        validation_data=dataset.take(scenario.EVALUATION_BATCHES).batch(1),
        callbacks=callbacks,
        verbose=0,
    )
    reach("end of fit")
say("done", weights=np.concatenate([weights.ravel() for weights in model.get_weights()]).tolist())
