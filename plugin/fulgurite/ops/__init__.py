"""The ops: their checks, plain-torch paths, choice of path and autograd.

A small op has a file: ``combined_margin``, ``cscm``, ``smooth_l1`` and ``svm``. A large one has a folder:
``augment``, ``margin_softmax`` and ``resnet``. The other files are shared.
"""
