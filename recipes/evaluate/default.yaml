# What `trlwm evaluate` does with no flags. Every other recipe here starts from these values.
texts: 64
tokens: 128
lengths: [32, 64, 96, 128]
samplings: [plain, chat]
attacks: ["substitute:0.2", "substitute:0.5", "delete:0.2", "lookalike:0.5", "quantize:4", "merge:0.5", "restore:last-1"]
baselines: [kgw]
other_models: [distilbert/distilgpt2]
