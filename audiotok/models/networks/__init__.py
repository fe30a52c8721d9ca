"""Our own fast forms of the networks. They import only torch and NumPy, and on CPU, Numba."""
