"""The ways in which people hand their data to `fit`. Each function returns its arguments."""

import random

import keras
import numpy as np

SAMPLES, BATCH = 42, 12
STEPS_AN_EPOCH = 4
samples_read, batches_made = [], []


def arrays(x, y):
    return {"x": x, "y": y, "batch_size": BATCH - 3, "validation_split": 0.2}


def arrays_in_stretches(x, y):
    return {"x": x, "y": y, "batch_size": 4, "steps_per_epoch": STEPS_AN_EPOCH, "validation_data": (x, y)}


def shuffled(x, y):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((x, y)).shuffle(SAMPLES)


def dataset(x, y):
    import tensorflow as tf

    noise = keras.layers.RandomBrightness(0.2, value_range=(-9, 9))
    batches = shuffled(x, y).shuffle(5).batch(BATCH)
    noisy = batches.map(lambda x, y: (noise(x[:, :, None, None])[:, :, 0, 0], y))
    if keras.backend.backend() == "tensorflow":
        noisy = noisy.prefetch(2)
    else:  # Keras looks at one batch first, and how much noise is drawn for that must not depend on timing
        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False
        noisy = noisy.with_options(options)
    return {"x": noisy, "validation_data": shuffled(x, y).batch(20)}


def split_by_tensorflow(x, y):
    import tensorflow as tf

    order = tf.random.shuffle(tf.range(SAMPLES))
    train, test = (shuffled(tf.gather(x, rows), tf.gather(y, rows)) for rows in (order[:32], order[32:]))
    return {"x": train.batch(8), "validation_data": test.batch(8)}


def in_any_order(x, y):
    batches = shuffled(x, y).map(lambda x, y: (x, y), num_parallel_calls=2, deterministic=False).batch(BATCH)
    return {"x": batches, "validation_data": (x, y)}


def shuffled_in_parts(x, y):
    import tensorflow as tf

    batches = tf.data.Dataset.range(1).flat_map(lambda _: shuffled(x, y)).batch(BATCH)
    return {"x": batches, "validation_data": (x, y)}


def cached(x, y):
    return {"x": shuffled(x, y).cache().shuffle(9).batch(BATCH), "validation_data": (x, y)}


def repeated(x, y):
    return {
        "x": shuffled(x, y).repeat().batch(BATCH),
        "steps_per_epoch": STEPS_AN_EPOCH,
        "validation_data": shuffled(x, y).repeat().batch(5),
        "validation_steps": 2,
    }


def repeated_and_counted(x, y):
    """Its variable tells how many batches were made."""
    import tensorflow as tf

    def count(x, y):
        batches_made[0].assign_add(1.0)
        return x, y

    batches_made.append(tf.Variable(0.0))
    return repeated(x, y) | {"x": shuffled(x, y).repeat().batch(BATCH).map(count)}


def arrays_alone(x, y):
    return {"x": x, "y": y, "batch_size": BATCH}


def one_batch(x, y):
    return arrays_alone(x, y) | {"batch_size": SAMPLES}


def unknown_length(x, y):
    batches = shuffled(x, y).filter(lambda *_: True).batch(BATCH)
    return {"x": batches, "validation_data": batches}


def from_generator(x, y):
    import tensorflow as tf

    def samples():
        for index in np.random.permutation(SAMPLES):
            yield x[index], y[index]

    signature = (tf.TensorSpec([4]), tf.TensorSpec([1]))
    batches = tf.data.Dataset.from_generator(samples, output_signature=signature).batch(BATCH)
    return {"x": batches.prefetch(2), "validation_data": (x, y)}


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y, noise=0.1, **options):
        super().__init__(**options)
        self.x, self.y, self.noise = x, y, noise
        self.order = np.arange(len(x))
        self.rng = np.random.default_rng(1)
        self.served = 0

    def __len__(self):
        return STEPS_AN_EPOCH

    def __getitem__(self, index):
        rows = self.order[index * BATCH : (index + 1) * BATCH]
        samples_read.extend(rows)
        if not self.noise:
            return self.x[rows], self.y[rows]
        self.served += 1
        noise = self.rng.normal() + np.random.normal() + random.random() + self.served / 100
        return self.x[rows] + np.float32(self.noise * noise), self.y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


def py_dataset(x, y):
    return {"x": Batches(x, y), "validation_data": Batches(x, y)}


def py_dataset_with_its_length(x, y):
    return py_dataset(x, y) | {"steps_per_epoch": STEPS_AN_EPOCH}


def py_dataset_with_workers(x, y):
    batches = Batches(x, y, noise=0, workers=2)
    batches.on_epoch_end = lambda: None  # with workers, Keras's own order would be a matter of timing
    return {"x": batches, "validation_data": (x, y)}


class Queue(Batches):
    def __getitem__(self, _index):
        self.order = np.roll(self.order, 5)
        return super().__getitem__(0)


def py_dataset_that_reading_changes(x, y):
    return {"x": Queue(x, y), "validation_data": (x, y)}


def generator(x, y):
    def batches():
        while True:
            for rows in np.array_split(np.random.permutation(SAMPLES), 6):
                yield x[rows], y[rows]

    return {"x": batches(), "steps_per_epoch": STEPS_AN_EPOCH, "validation_data": (x, y)}


def data_loader(x, y):
    import torch

    samples = torch.utils.data.TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
    loader = torch.utils.data.DataLoader(samples, BATCH, shuffle=True)
    return {"x": loader, "validation_data": torch.utils.data.DataLoader(samples, 20)}
