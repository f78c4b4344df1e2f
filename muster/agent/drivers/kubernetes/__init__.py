"""Runs replicas as pods, bound to the nodes that Muster has planned."""
