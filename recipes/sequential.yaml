# The paper's sequential code. Responses are long enough for a few sentences.
detector: sequential
detector_settings: {code: "10"}
response_length: 64
alignment_kl: 0.06
per_device_train_batch_size: 16
total_episodes: 384
check_texts: 32
check_tokens: 200
