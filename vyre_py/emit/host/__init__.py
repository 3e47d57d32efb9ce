"""Machine code for the host: the threads of a gang are the lanes of SIMD instructions."""
