# An 8B chat model with LoRA, sized for one 80 GB card. Not run at full size.
model: Qwen/Qwen3-8B
chat: true
chat_template_kwargs: {enable_thinking: false} # Or 512 tokens would end before the answer began.
dataset: trl-lib/ultrafeedback-prompt
reward_model: Skywork/Skywork-Reward-V2-Qwen3-0.6B
lora_rank: 16
lora_depth: 1
learning_rate: 1.0e-4
response_length: 512
alignment_kl: 0.12
per_device_train_batch_size: 4
gradient_accumulation_steps: 4
activation_checkpointing: true
total_episodes: 16384
save_steps: 50
check_tokens: 256
