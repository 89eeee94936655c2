# fulgurite train recipe=face backbone=vit optimizer=adamw
# arcface_torch's vit_t. Its vit_s is 512 wide, and its vit_b 24 deep as well.
_target_: fulgurite.recipes.backbones.ViT
embedding_size: 512
patch_size: 9
width: 256
depth: 12
heads: 8
mlp_ratio: 4.0
