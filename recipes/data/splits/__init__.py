"""Which images are trained on and which validate, and keeping the two apart.

``draw`` draws a hold-out, ``holdout`` records and restores it, and ``overlap`` finds what is on both sides.
"""
