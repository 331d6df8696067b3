"""The four-direction scan in Triton; launch.py describes the passes."""
