# The paper's safety alignment setting on opt-1.3b. Not run at full size.
# The paper gives the steps, batch, α, β and γ. The learning rates, ranks and SFT steps are our choice.
model: facebook/opt-1.3b
dataset: PKU-Alignment/PKU-SafeRLHF
reward_model: safety
alpha: 0.5
sft: {steps: 2000, learning_rate: 1.0e-5}
detector: classifier
detector_settings:
  {form: published, negatives: [human], max_tokens: 128, pairs_per_step: 4, learning_rate: 1.0e-5}
attacks: [none]
response_length: 128
per_device_train_batch_size: 4
gradient_accumulation_steps: 1
num_mini_batches: 1
total_episodes: 40000
kl_coef: 0.1
forward_kl_coef: 0
lora_rank: 0
learning_rate: 1.0e-5
save_steps: 500
logging_steps: 20
