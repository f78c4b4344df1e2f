"""Runs replicas as plain processes on this host, each under a supervisor that outlives the agent."""
