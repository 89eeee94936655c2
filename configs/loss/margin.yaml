# fulgurite train recipe=classify loss=margin margin=arcface
# Softmax on the cosines to class centres. The recipe takes the scale and margins from the margin group.
_target_: fulgurite.MarginSoftmaxLoss
