# The paper's B.4: detection with the prompt, beside the usual figures without it.
texts: 256
samplings: [plain]
baselines: []
attacks: []
with_prompt: true
