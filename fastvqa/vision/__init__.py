"""Decoding images, and the pretrained encoders that turn them into features.

`images.open_image` decodes an image of any supported kind. An `Encoder` (`encoder`) turns images into region features,
and `encoder_choice.choose_encoder` finds the fastest accurate way to run a given model.
"""
