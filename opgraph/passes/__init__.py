"""Functions from a program to an equivalent one."""
