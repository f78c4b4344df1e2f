"""Keras's fit, made preemptible by the two marked lines.

muster run --checkpoints -- python train_keras.py
"""

import keras
import toy

from muster_runtime.trainers.keras import PreemptionCallback  # Muster

keras.utils.set_random_seed(0)
model = keras.Sequential([keras.layers.Dense(16, "tanh"), keras.layers.Dropout(0.1), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.01), "mse")
show_steps = keras.callbacks.LambdaCallback(
    on_train_batch_end=lambda batch, logs: toy.show_step(int(model.optimizer.iterations))
)
model.fit(
    toy.inputs,
    toy.targets,
    batch_size=16,
    epochs=toy.EPOCHS,
    validation_data=(toy.inputs[:32], toy.targets[:32]),
    verbose=0,
    callbacks=[
        PreemptionCallback(),  # Muster
        show_steps,
    ],
)
toy.show_result(1, model.get_weights())
