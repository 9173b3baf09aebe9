"""A run's folder, its recipe and its stages: what `trlwm align` and `trlwm reward` do."""
