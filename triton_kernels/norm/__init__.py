"""LayerNorm and RMSNorm, with the sum before them and the gate after them."""
