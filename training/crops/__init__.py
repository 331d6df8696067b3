"""What the cropping models share: metrics, candidate boxes, pooling over regions, and training on GAIC."""
