"""Triton kernels. Each public function has the name, the arguments and the result of its counterpart in ``cpu``."""
