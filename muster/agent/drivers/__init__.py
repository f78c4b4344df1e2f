"""A driver runs replicas on one kind of node."""
