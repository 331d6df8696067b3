"""The ranker: a small VMamba that scores candidate crops, distilled from pretrained encoders."""
