"""One file an op: checks, the plain-torch path, dispatch and autograd."""
