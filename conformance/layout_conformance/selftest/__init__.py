"""The kit's test of itself: faulty subjects that it must catch and name, and honest ones that it must pass.

The subjects stand on `gguf` and NumPy. They share no code with the codec, the permutation or the diagnosis.
"""
