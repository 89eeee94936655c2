"""Which images are trained on and which are measured, and keeping the two apart."""
