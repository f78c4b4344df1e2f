import json
import os
import sys
import time
from pathlib import Path

import keras
import numpy

settings = json.loads(sys.argv[1])
keras.utils.set_random_seed(0)
x = numpy.random.normal(size=(settings["samples"] + 8, 6)).astype("float32")
y = numpy.sin(x.sum(1))
y[-8:] *= -1


class Tell(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs):
        # The weights stand for the samples, since nothing else decides them.
        print("\nSTEP", json.dumps(self.model.get_weights()[-1].tolist()), flush=True)
        if Path(os.environ.get("DAWDLE", "/nonexistent")).exists():
            time.sleep(0.4)


model = keras.Sequential(
    [
        keras.Input((6,)),
        keras.layers.Dense(8, "tanh"),
        *[keras.layers.BatchNormalization()] * settings["batch_norm"],
        keras.layers.Dropout(settings["dropout"]),
        keras.layers.Dense(1),
    ]
)
model.compile(keras.optimizers.Adam(0.02), "mse")
stop = keras.callbacks.EarlyStopping(patience=100, restore_best_weights=settings["best"])
model.fit(
    x[:-8],
    y[:-8],
    batch_size=settings["batch"] * settings["accumulation"],
    epochs=settings["epochs"],
    validation_data=(x[-8:], y[-8:]),
    callbacks=[stop, keras.callbacks.ReduceLROnPlateau(patience=1), Tell()],
    verbose=0,
)
print("\nWEIGHTS", json.dumps([value for each in model.get_weights() for value in each.flatten().tolist()]))
