"""Every change of state. An action takes an actor, and commits its change and its event together.

To avoid deadlocks, a transaction locks at most one job, or an array and then its members, before any node.
"""
