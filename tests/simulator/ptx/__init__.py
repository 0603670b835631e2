"""Executes the PTX that Triton emits, with checks for races and for accesses out of bounds."""
