"""Number formats, rounding methods and their kernels. Arrays in, arrays out."""
