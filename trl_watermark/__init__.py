"""Watermark a language model's weights during its alignment run, and detect its text."""

# `trlwm --help` must not wait for torch, nor detection for TRL.
__lazy_modules__ = [
    "trl_watermark.detectors.base",
    "trl_watermark.detectors.panel",
    "trl_watermark.training.config",
    "trl_watermark.training.integrations.add_watermark",
    "trl_watermark.training.ppo.trainer",
    "trl_watermark.training.rewards.models",
]

from trl_watermark.detectors.base import Detection, Detector
from trl_watermark.detectors.panel import Panel
from trl_watermark.errors import WatermarkError
from trl_watermark.training.config import PPOConfig, WatermarkPPOConfig
from trl_watermark.training.integrations.add_watermark import add_watermark
from trl_watermark.training.ppo.trainer import PPOTrainer, WatermarkPPOTrainer
from trl_watermark.training.rewards.models import RewardModel

__all__ = [
    "Detection",
    "Detector",
    "PPOConfig",
    "PPOTrainer",
    "Panel",
    "RewardModel",
    "WatermarkError",
    "WatermarkPPOConfig",
    "WatermarkPPOTrainer",
    "add_watermark",
]
