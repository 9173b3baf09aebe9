# The paper's B.2: prompts unlike the training ones. --domain names others. These Hub datasets have not been run.
texts: 256
samplings: [plain]
baselines: []
attacks: []
domains: [HuggingFaceFW/fineweb, trl-lib/ultrafeedback-prompt]
