"""Decoding images, and the pretrained encoders that turn them into features."""
