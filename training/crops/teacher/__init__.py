"""The teacher of small croppers: a head on pretrained encoders, and learning from it."""
