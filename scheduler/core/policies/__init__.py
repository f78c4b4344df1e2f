"""Policies differ in order and sizes. Each is a function that fills in a Draft."""
