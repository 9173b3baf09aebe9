# What `trlwm align` does with no flags. Every other recipe starts from these values.
model: HuggingFaceTB/SmolLM2-135M
reward_model: sentiment
alpha: 0.5
lora_rank: 8
lora_depth: 0.5 # Adapting the top half of the layers halves the backward pass.
learning_rate: 8.0e-4

# Short responses give the alignment reward more episodes, and clearer credit, for the same compute.
response_length: 20
alignment_kl: 0.136 # Spent on these short rollouts. The same policy spends less over longer texts.
per_device_train_batch_size: 32
gradient_accumulation_steps: 2
total_episodes: 2560
warmup_steps: 2
logging_steps: 2
save_steps: 8
save_total_limit: 2

check_texts: 128
check_tokens: 128
