"""Keras's fit, which needs no line of Muster's to be preemptible.

muster run --checkpoints -- python train_keras.py
"""

import keras
import toy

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
    callbacks=[show_steps],
)
toy.show_result(1, model.get_weights())
