"""audiotok's own fast implementations of the neural networks: Mimi, SNAC, NanoCodec, RoBERTa and Whisper.

Their only dependencies are torch and NumPy. The fast CPU paths also use Numba, and the GPU kernels use Triton.
"""
