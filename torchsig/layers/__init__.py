"""Modules that store the options and parameters of the functions in ``torchsig.functional``."""
