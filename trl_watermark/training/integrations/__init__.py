"""`add_watermark`, and all that knows the insides of TRL's trainers."""
