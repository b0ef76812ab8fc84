"""The families that run pretrained weights. Only `engine.pretrained` enables them."""
