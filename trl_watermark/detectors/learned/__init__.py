"""The paper's detectors, which learn what to look for."""
