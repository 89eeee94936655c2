# fulgurite train recipe=classify optimizer=finetune
# AdamW at a rate that keeps what a pretrained backbone knows.
defaults: [adamw, _self_]

lr: 3.0e-4
weight_decay: 0.05
