# The paper's B.1: human negatives alone. Add `starting_model` to them, and `trlwm evaluate` shows the difference.
# Not run at this size.
alpha: 0
detector: classifier
detector_backbone: EleutherAI/pythia-70m
detector_settings:
  form: published
  negatives: [human]
  max_tokens: 32
  num_negatives: 512
  num_calibration_texts: 1000
attacks: [none]
kl_coef: 0.02
learning_rate: 2.0e-3
response_length: 32
gradient_accumulation_steps: 1
total_episodes: 1024
