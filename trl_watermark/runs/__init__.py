"""A run's folder and settings, and what `trlwm mark`, `align` and `reward` do."""
