"""The agent: it tells the server what its nodes have and do, and carries out what the server desires."""
