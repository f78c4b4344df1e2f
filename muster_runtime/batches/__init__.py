"""`handler.batches`: each rank's part of every global batch, the same after any resume and at any size."""
