"""The margin softmax (ArcFace, CosFace, SphereFace) without its ``[B, C]`` logits.

With normalised embeddings E ``[B, D]`` and normalised centres W ``[C, D]``, and the *negatives* being all
classes but a sample's target::

    exp_logits = exp(scale · (E @ Wᵀ − row_max))         [B, C], 0 at the target
    exp_sums = exp_logits.sum(1)                         [B]
    loss = softplus(log(exp_sums) + scale · row_max − scale · margin(target cosine))

``row_max`` keeps the exponential in range; the kernels leave it out up to a scale of 64. Apart from one row
for each sample's target, the gradients are two more products::

    for E: weighted_centers = exp_logits @ W             [B, D], times a number for each sample
    for W: exp_logitsᵀ @ grad_factor                     grad_factor is E times that number

The second has rank B at most, so ``CenterSGD`` takes its two factors and never forms it whole.

In reading order:

- ``loss``: the public function, the choice of path, and autograd for the common case.
- ``chunk_loop``: the three products, a chunk of classes at a time, in plain torch and in kernels.
- ``launchers``: those loops as functions of tensors, which ``torch.compile`` sees as one op each.
- ``split``: the general case, with sub-centres, a margin for each sample, ``partial_fc`` or ``sharded``.
- ``low_rank_grad``: the centres' gradient between ``backward()`` and ``step()``; ``loss_scale`` unscales it.
"""
