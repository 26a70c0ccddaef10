"""The only engine package that calls llama.cpp.

ctypes catches neither a failed assertion nor a C++ exception, so every precondition on which
llama.cpp aborts is checked in Python before the call.
"""
