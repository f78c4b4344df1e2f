"""Lets mpirun start ranks inside a job's workers: `rsh` stands in for ssh, and `worker` for sshd."""
