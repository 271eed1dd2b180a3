"""The C++ of the decoder on a CPU. `decoding/native.py` writes the programs that it runs."""
