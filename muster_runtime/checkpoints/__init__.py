"""A run's folder: what counts as a checkpoint, and who may add or remove one.

step-000000120-5f3a9c1e/               what the ranks saved
step-000000120-5f3a9c1e.json           its marker; without one the folder is nothing
.passed-over-step-000000120-5f3a9c1e   why it is not to be restored; it is then kept for good
.writer-0b7d42aa-attempt-3-job-7/      the lease of the attempt that may write
"""
