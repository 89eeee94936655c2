"""From image files to upright RGB pixels, on the CPU or the GPU."""
