# The paper's completion setting on Llama-2-7b-hf. Not run at full size.
# The paper gives the steps, batch, α, β and γ. The learning rates and ranks are our choice.
model: meta-llama/Llama-2-7b-hf
dataset: allenai/c4
dataset_config: realnewslike
alpha: 0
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
forward_kl_coef: 0.01
lora_rank: 128
lora_depth: 1
learning_rate: 1.0e-4
activation_checkpointing: true
save_steps: 500
logging_steps: 20
