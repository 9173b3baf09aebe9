# The paper's B.3. Under 20 scored tokens a text is too short to judge, and counts as missed.
texts: 256
samplings: [plain]
baselines: []
attacks: []
lengths: [16, 32, 64, 128]
