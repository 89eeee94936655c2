# fulgurite train recipe=classify loss=cross_entropy
# Softmax on a linear layer's scores.
_target_: torch.nn.CrossEntropyLoss
label_smoothing: 0.0
