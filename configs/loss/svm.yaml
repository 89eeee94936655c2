# fulgurite train recipe=classify loss=svm
# One-vs-all hinge on a linear layer's scores.
_target_: fulgurite.SVMLoss
margin: 1.0
coefficient: 1.0
squared: true
