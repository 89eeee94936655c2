"""The ops: their checks, plain-torch paths, choice of path and autograd.

Each public op has a file: ``augment``, ``cscm``, ``margin``, ``margin_softmax``, ``smooth_l1`` and ``svm``.
``batch_norm`` and ``stem`` serve the fused backbone. The other files are the parts of these.
"""
