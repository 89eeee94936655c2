# fulgurite train recipe=wsddn refinement=oicr
# Each head learns from one box a class, picked as in OICR. preset=voc07_vgg16 has OICR's weights too.
defaults: [mist, _self_]

top_share: 0.0
