"""Equilibrium propagation, and the two exact rules that it is compared with."""
