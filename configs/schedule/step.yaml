# fulgurite train recipe=wsddn schedule=step
# A tenth after 4/7 of the run.
defaults: [linear, _self_]

decay: step
