"""Turns the operator's functions into programs that the back ends can compile."""
