# A chat model, with a reward model trained from preferences first. Not run at full size.
model: HuggingFaceTB/SmolLM2-135M-Instruct
chat: true
dataset: trl-lib/ultrafeedback-prompt
reward_model: helpfulness
response_length: 96
alignment_kl: 0.12
per_device_train_batch_size: 8
total_episodes: 1024
learning_rate: 4.0e-4
check_tokens: 200
