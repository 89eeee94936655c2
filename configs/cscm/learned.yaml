# fulgurite train recipe=wsddn cscm=learned
# Maps from a linear layer on the features, which learns from the tags.
source: learned
start_batch: 100
stop_batch: null
fg_threshold: 0.15
context_scale: 2.2
area_sqrt: true
map_size: 256
top_share: 0.03
bottom_share: 0.4
smoothing: 0.0
foreground: true  # if the backbone has attention
lr_factor: 25.0  # times optimizer.lr
