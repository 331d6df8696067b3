"""The starter model: a small VMamba that ranks candidate crops, distilled from pretrained encoders."""
