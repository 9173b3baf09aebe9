"""The default detector, whose key fixes what to look for."""
